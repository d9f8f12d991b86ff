"""A run's rows from its data, with no model or device."""

from shadegrad.train.rows.data import packed, select


def prepared(data, tokenizer, settings, chat_template, say, *more, **named):
    """The rows to train on, and those held out. `say` gets the sizes too."""
    return packed(select(data, tokenizer, settings, chat_template, say, *more, **named), settings, say)
