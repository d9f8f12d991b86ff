"""Every text of a conversation reaches the rows, or the run says what the chat template leaves out."""

import copy
import importlib
import json

import numpy as np
import pytest
from data_rows import prepared

from shadegrad.core.errors import DataError
from shadegrad.models import sandbox
from shadegrad.models.tokenizer import from_folder, from_gguf
from shadegrad.models.vocabulary.common import BYTE_TOKENS
from shadegrad.train.rows.packing import IGNORED
from shadegrad.train.settings import Settings

CALLS = "{% for c in m.tool_calls %}[RUN]{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
WHOLE = (
    "{% if tools %}[TOOLS]{{ tools | tojson }}{% endif %}{{ '[FAST]' if enable_thinking is false }}"
    "{% for m in messages %}[{{ m.role }}]{{ m.thinking if loop.last }}{{ m.content }}" + CALLS + "</s>"
    "{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
)
HEADERLESS = (
    "{% for m in messages %}{% if m.role == 'user' %}[ASK]"
    "{{ messages[0].content + ' ' if loop.last and messages[0].role == 'system' }}{{ m.content }}[/ASK]"
    "{% elif m.role == 'tool' %}[GOT]{{ m.content }}[/GOT]{% elif m.role == 'assistant' %}{% generation %}"
    "{{ m.content }}" + CALLS + "{{ eos_token }}{% endgeneration %}{% endif %}{% endfor %}"
)
CUTTING = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content.split('</think>')[-1] }}"
    "{{ '</s>' if m.role == 'assistant' }}{% endfor %}{{ '[assistant]<think>\n' if add_generation_prompt }}"
)
FUNCTION = {
    "name": "tide",
    "description": "Tells the tide",
    "parameters": {"type": "object", "properties": {"port": {"type": "string", "description": "Where"}}},
}
CALL = {"name": "tide", "arguments": {"port": 'Kö"ln', "days": 2}}
SPELLED = CALL | {"arguments": json.dumps(CALL["arguments"])}
RUN = '[RUN]tide{"port": "Kö\\"ln", "days": 2}</s>'
FIELDS = {"model": "llama", "tokens": ["<unk>", "<s>", "</s>", *BYTE_TOKENS, "▁"], "add_space_prefix": False}
TOKENIZER = from_gguf({f"tokenizer.ggml.{key}": value for key, value in FIELDS.items()}, "x.gguf")


def says(role, content, **more):
    return {"role": role, "content": content, **more}


SYSTEM, ASKED, ANSWER = says("system", "Be brief."), says("user", "Tide?"), says("assistant", "It is low.")
CALLING = says("assistant", "", tool_calls=[{"type": "function", "function": CALL}])
USING = [ASKED, CALLING, says("tool", "low"), ANSWER]
FULL = {
    "tools": [{"type": "function", "function": FUNCTION}],
    "messages": [SYSTEM, *USING[:-1], ANSWER | {"reasoning_content": "Hm."}],
}


def run(records, template, tokenizer=TOKENIZER, **options):
    """The first row's text, the text that it learns, and what was said."""
    said = []
    records = [each if isinstance(each, dict) else {"messages": each} for each in records]
    rows, _ = prepared(records, tokenizer, Settings(**options), template, said.append)
    tokens, targets, _, numbers = rows[0]
    text, learned = tokenizer.decode(tokens[numbers > 0][1:]), tokenizer.decode(targets[targets != IGNORED])
    return text, learned, "\n".join(said)


@pytest.mark.parametrize(
    "record",
    [
        {
            "tools": json.dumps(FULL["tools"]),
            "messages": [
                ASKED,
                says("assistant", None, tool_calls=[{"id": "a", "type": "function", "function": SPELLED}]),
                says("tool", "low", tool_call_id="a"),
                ANSWER | {"tool_calls": None, "function_call": None},
            ],
        },
        {
            "functions": [FUNCTION],
            "messages": [
                ASKED,
                says("assistant", None, function_call=SPELLED),
                says("function", "low", name="tide"),
                ANSWER,
            ],
        },
        *(
            {
                "tools": json.dumps([FUNCTION]),
                "conversations": [
                    {"from": "human", "value": "Tide?"},
                    {"from": "function_call", "value": call},
                    {"from": "observation", "value": "low"},
                    {"from": "gpt", "value": "It is low."},
                ],
            }
            for call in (
                json.dumps(CALL),
                json.dumps([SPELLED]),
                f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>",
            )
        ),
    ],
)
def test_spellings_of_tools_and_calls(record):
    text, learned, said = run([record], WHOLE, assistant_loss_only=True)
    tools = json.dumps(FULL["tools"])
    assert text == f"[TOOLS]{tools}[user]Tide?</s>[assistant]{RUN}[tool]low</s>[assistant]It is low."
    assert learned == f"{RUN}It is low.</s>"
    assert said.startswith("data: 1 example\n")


def test_a_result_may_be_a_json_value():
    assert '[tool]{"é": [1]}</s>' in run([[ASKED, CALLING, says("tool", {"é": [1]}), ANSWER]], WHOLE)[0]


def test_a_records_options_come_before_the_runs():
    record, off = {"messages": [ASKED, ANSWER]}, {"enable_thinking": False}
    assert run([record], WHOLE, template_options=off)[0].startswith("[FAST]")
    assert run([record | {"chat_template_kwargs": off}], WHOLE)[0].startswith("[FAST]")
    record["chat_template_kwargs"] = '{"enable_thinking": true}'
    assert run([record], WHOLE, template_options=off)[0].startswith("[user]")


def test_options_and_fields_that_the_template_lacks_are_named():
    said = run(
        [[ASKED | {"speaker": "Ann"}, ANSWER | {"reasoning": ["Hm"]}]],
        WHOLE,
        template_options={"effort": "low"},
    )[2]
    assert "leaves out the messages' field 'reasoning' in 1 example" in said
    assert "leaves out the option 'effort' in 1 example" in said
    assert "leaves out the messages' field 'speaker' in 1 example" in said


@pytest.mark.parametrize(("field", "value"), [("name", "Ann"), ("train", False), ("loss_mask", 0)])
def test_a_field_is_named_unless_it_changes_the_text(field, value):
    """The template has the word `name`, but only for calls."""
    record = [ASKED | {field: value}, CALLING, says("tool", "low", name="tide"), ANSWER]
    assert f"leaves out the messages' field '{field}' in 1 example" in run([record], WHOLE)[2]
    assert "leaves out" not in run([record], WHOLE.replace("m.role", f"m.role ~ m.{field}"))[2]


@pytest.mark.parametrize(
    ("old", "new", "what"),
    [
        ("in messages", "in messages if m.role != 'system'", "the system message"),
        ("in messages", "in messages if m.role != 'user'", "text of the user's messages"),
        ("in messages", "in messages if m.content != 'Tide?'", "text of the user's messages"),
        ("in messages", "in messages if m.role != 'tool'", "results of tools"),
        ("m.content", "m.content.replace('is ', '')", "text of the answers"),
        ("m.content", "m.content[:9]", "text of the answers"),
        ("m.thinking", "''", "the last answer's reasoning"),
        ("if tools", "if false", "the tools on offer"),
        ("m.tool_calls", "[]", "tool calls"),
        ("c.function.arguments", "{}", "arguments of tool calls"),
        ("c.function.arguments", "c.function.arguments.port", "arguments of tool calls"),
    ],
)
def test_an_omission_from_every_example_stops_the_run(old, new, what):
    assert "leaves out" not in run([FULL], WHOLE)[2]
    with pytest.raises(DataError, match=rf"data\[0\]: the chat template leaves out {what}, .*chat_template"):
        run([FULL, FULL], WHOLE.replace(old, new))


def test_a_word_that_is_written_elsewhere_does_not_hide_an_omission():
    with pytest.raises(DataError, match="leaves out the system message"):
        run(
            [[says("system", "user"), says("user", "user"), ANSWER]],
            WHOLE.replace("messages", "messages[1:]"),
        )


@pytest.mark.parametrize(
    "written",
    [
        "m.content | upper",
        "m.content | indent(2)",
        "m.content | tojson(ensure_ascii=true)",
        "[m.content] | string",
        "m.content.replace('/no_think', '')",
        "m.content if m.content[0] in 'KI' else raise_exception('odd')",
    ],
)
def test_a_text_that_is_only_respelled_is_not_left_out(written):
    messages = [says("user", 'Köln /no_think "now"\nplease'), ANSWER]
    assert "leaves out" not in run([messages], WHOLE.replace("m.content", written))[2]


def test_an_omission_from_some_examples_is_counted():
    template = WHOLE.replace("in messages", "in messages if m.role != 'system'").replace(
        "m.tool_calls", "(m.tool_calls or [])[:1]"
    )
    twice = [ASKED, CALLING | {"tool_calls": CALLING["tool_calls"] * 2}]
    said = run([[ASKED, ANSWER], *[[SYSTEM, ASKED, ANSWER]] * 2, twice], template)[2]
    assert "leaves out the system message in 2 examples (first: data[1]); move its text" in said
    assert "leaves out tool calls in 1 example (first: data[3]), so they are dropped" in said
    assert "training on 3 examples" in said


def test_what_templates_drop_on_purpose_is_counted():
    template = WHOLE.replace("tools | tojson", "tools[0].function.name")
    template = template.replace("m.content", "m.content if not m.tool_calls")
    record = copy.deepcopy(FULL)
    record["messages"][2] |= {"content": "Let me see.", "reasoning": "So."}
    said = run([record], template)[2]
    for what in (
        "earlier turns' reasoning",
        "the text beside tool calls",
        "descriptions or parameters of tools",
    ):
        assert f"leaves out {what} in 1 example (first: data[0])\n" in said


def test_the_system_message_goes_where_it_is_at_inference():
    text, learned, said = run([[SYSTEM, ASKED, ANSWER, *USING]], HEADERLESS, assistant_loss_only=True)
    assert text == f"[ASK]Tide?[/ASK]It is low.</s>[ASK]Be brief. Tide?[/ASK]{RUN}[GOT]low[/GOT]It is low."
    assert learned == f"It is low.</s>{RUN}It is low.</s>"
    assert "leaves out" not in said
    assert run([[SYSTEM, ASKED, ANSWER]], HEADERLESS)[1] == "[ASK]Be brief. Tide?[/ASK]It is low.</s>"
    unanswered = [SYSTEM, ASKED, ANSWER, says("user", "Thanks")]
    assert (
        run([unanswered], HEADERLESS, assistant_loss_only=True)[0] == "[ASK]Be brief. Tide?[/ASK]It is low."
    )


@pytest.mark.parametrize("opens", [True, False])
@pytest.mark.parametrize(
    "last",
    [
        says("assistant", "<think>\ntwo\n</think>\n\nB"),
        says("assistant", "\ntwo\n</think>\n\nB"),
        *(says("assistant", "B", **{name: "two"}) for name in ("reasoning_content", "thinking", "reasoning")),
    ],
)
def test_the_last_reasoning_is_learned_though_the_template_cuts_it(last, opens):
    messages = [ASKED, says("assistant", "<think>one</think>A"), ASKED, last]
    template = CUTTING if opens else CUTTING.replace("<think>\n", "")
    text, learned, said = run([messages], template, assistant_loss_only=True)
    assert text == "[user]Tide?[assistant]A</s>[user]Tide?[assistant]<think>\ntwo\n</think>\n\nB"
    assert learned == "A</s>" + "<think>\n" * (not opens) + "two\n</think>\n\nB</s>"
    assert "leaves out earlier turns' reasoning in 1 example" in said


def test_reasoning_is_not_put_where_the_prompt_turns_it_off():
    with pytest.raises(DataError, match=r"leaves out the last answer's reasoning.*turn thinking on"):
        run([[ASKED, ANSWER | {"thinking": "Hm"}]], CUTTING.replace("<think>\n", "<think></think>"))


def test_answers_without_a_header():
    messages = [*USING[:3], CALLING, says("tool", "a[/GOT]"), says("tool", " b\n"), ANSWER, ANSWER, *USING]
    expected = f"{RUN * 2}{'It is low.</s>' * 2}{RUN}It is low.</s>"
    assert run([messages], HEADERLESS, assistant_loss_only=True)[1] == expected
    assert run([[*USING[:3], ANSWER | {"weight": 0}]], HEADERLESS)[1].endswith("[GOT]low[/GOT]")


def test_the_text_rendered_grows_as_the_conversation_does(monkeypatch):
    sizes, real = [], sandbox.render

    def render(*given):
        text = real(*given)
        sizes[-1] += len(text)
        return text

    monkeypatch.setattr(sandbox, "render", render)
    for count in (10, 80):
        sizes.append(0)
        run([[SYSTEM, *USING * count]], HEADERLESS, assistant_loss_only=True)
    assert sizes[1] < 9 * sizes[0]


@pytest.mark.heavy
def test_the_mask_is_that_of_generation_tags_in_transformers(smollm2):
    messages = [*USING, says("user", "And é😀?"), says("assistant", "\n\nHigh"), *USING]
    theirs = importlib.import_module("transformers").AutoTokenizer.from_pretrained(smollm2)
    expected = theirs.apply_chat_template(
        messages, chat_template=HEADERLESS, return_assistant_tokens_mask=True
    )
    settings = Settings(assistant_loss_only=True)
    rows, _ = prepared([{"messages": messages}], from_folder(smollm2), settings, HEADERLESS, str)
    targets = np.where(expected["assistant_masks"], expected["input_ids"], IGNORED)[1:]
    assert rows[0, 1, : len(targets)].tolist() == targets.tolist()
