"""The checks that every family of models passes. docs/adding-models.md shows how to use them."""

import importlib
from functools import partial

import numpy as np
import pytest
from model_fixtures import load_small, save_family, save_tiny
from model_judges import separate_loss, their_logits, transformers_model

import shadegrad as sg
from shadegrad.models import write_gguf
from shadegrad.models.adapters.files import read_adapter, write_gguf_adapter, write_peft_adapter
from shadegrad.models.adapters.lora import Lora
from shadegrad.models.adapters.projections import initial_weights, projections
from shadegrad.models.decoder import Decoder
from shadegrad.models.plans import InferencePlans
from shadegrad.models.sampling import Picking
from shadegrad.models.sources.opening import open_model
from shadegrad.models.weights import upload_weights
from shadegrad.runtime.capture.plan import CapturedPlan
from shadegrad.testing.compare import nmse
from shadegrad.train.loss import Loss, Saving
from shadegrad.train.memory import lowered_gradients
from shadegrad.train.rows.packing import Example, pack
from shadegrad.train.settings import Settings

TEXT = "the rain in the north stays on the hills, and 12 sheep do not mind it at all"
TOKENS = np.random.default_rng(0).integers(3, 320, 45).tolist()
EVERYTHING = ("all", "token_embd", "output")
_RANK, _ALPHA = 4, 8


def load(model, **options):
    return load_small(model, **{"device": "vulkan"} | options)


def random_adapter(source, modules=("all",)):
    weights, rng = initial_weights(source, modules, _RANK, _ALPHA, 0), np.random.default_rng(0)
    for name, (_, b) in weights.matrices.items():
        b[...] = rng.normal(0, 0.01 if name == "token_embd" else 0.1, b.shape)
    return weights


def our_gradients(source, weights, rows, saving):
    """The mean loss of packed rows, and the gradients of the adapter's matrices."""
    device = sg.device("vulkan")
    decoder = Decoder(source.description, upload_weights(source, device, progress=False))
    decoder.adapter = lora = Lora(weights, device, trainable=True)
    lora.parameters.grad = sg.zeros(lora.parameters.shape, device=device)
    loss = Loss(decoder, Settings(context=rows.shape[-1], precision="exact"), packed=True)
    plan = CapturedPlan(lowered_gradients(loss, saving))
    loss.begin(rows)
    plan(*loss.inputs(rows))
    return loss.total.item(), lora.weights(lora.parameters.grad.numpy()).matrices


def their_gradients(model, source, weights, rows):
    """The same from PyTorch, with the adapter added to the weights and each example on its own."""
    torch = importlib.import_module("torch")
    merged = {name: each.detach().clone() for name, each in model.named_parameters(remove_duplicate=False)}
    leaves, places_of = {}, projections(source)
    for name, pair in weights.matrices.items():
        a, b = leaves[name] = [torch.tensor(each, requires_grad=True) for each in pair]
        layout = places_of[name].layout
        theirs = merged[layout.name]
        places = layout.ours(np.arange(theirs.numel()).reshape(theirs.shape), matrix=True)
        added = (_ALPHA / _RANK * b @ a).flatten()
        merged[layout.name] = (
            theirs.flatten().index_add(0, torch.tensor(places.ravel()), added).view_as(theirs)
        )
    loss = separate_loss(partial(torch.func.functional_call, model.eval(), merged, tie_weights=False), rows)
    loss.backward()
    return loss.item(), {name: [each.grad.numpy() for each in pair] for name, pair in leaves.items()}


class FamilyChecks:
    """Subclass it as `TestSomething`, once for each variant of the family that computes differently.

    Only the first test is quick. The fixtures `folder` and `reference` serve a subclass's own tests too.
    """

    model_type: str
    config = {}
    """Beside `SIZES`. Keep those where you can, so that families share shaders, and keep windows short."""
    for_llama_cpp = {}
    """Changes to the config, for what llama.cpp cannot express."""
    devices = ("vulkan",)
    """For the comparison of prefill."""

    @classmethod
    def save(cls, folder, **changes):
        """A random f32 model as transformers saves it."""
        return save_tiny(folder, cls.model_type, **cls.config | changes)

    @pytest.fixture(scope="class")
    @classmethod
    def folder(cls, tmp_path_factory):
        return cls.save(tmp_path_factory.mktemp("model"))

    @pytest.fixture(scope="class")
    @classmethod
    def reference(cls, folder):
        return transformers_model(folder)

    def test_its_gguf_file_decodes_as_its_folder_prefills(self, tmp_path):
        folder = save_family(tmp_path, self.model_type, shrunk=False, **self.config)
        path = write_gguf(folder, tmp_path / "model.gguf", "f32", progress=False).path
        assert nmse(load(path, chunks=[]).logits(TOKENS[:11]), load(folder).logits(TOKENS[:11])) <= 1e-5

    @pytest.mark.heavy
    def test_prefill_in_padded_chunks(self, folder, reference):
        for device in self.devices:
            assert nmse(load(folder, device=device).logits(TOKENS), their_logits(reference, TOKENS)) <= 1e-5

    @pytest.mark.heavy
    def test_decoding_two_sequences_at_once(self, folder, reference):
        """Each is prefilled in two goes, and copied to a slot that has held another text."""
        decoder, texts, logits = load(folder)._decoder, [TOKENS[:21], TOKENS[15:]], []
        one, greedy = InferencePlans(decoder, 64, [16], "f16"), Picking(None)
        plans = InferencePlans(decoder, 64, (), "f16", sequences=2)
        for sequence, text in enumerate(texts):
            one.clear(len(text))
            one.extend(text[:11])
            plans.adopt(one, sequence)
            text += one.first_token(one.last_hidden(text), greedy).wait()
            plans.adopt(one, sequence)
        for _ in range(10):
            picked = plans.next_token(greedy)
            for text, token in zip(texts, picked.wait(), strict=True):
                text.append(token)
            logits.append(decoder.logits(picked.hidden).numpy())
        for text, ours in zip(texts, np.stack(logits, 1), strict=True):
            assert nmse(ours, their_logits(reference, text[:-1])[-10:]) <= 1e-5
            assert ours.argmax(-1).tolist() == text[-10:]

    @pytest.mark.heavy
    def test_a_captured_step_starts_afresh_at_position_0(self, folder, reference):
        step = load(folder).capture_step()
        for tokens in (TOKENS[:-12:-1], TOKENS):
            logits = [step([token], [position]).numpy() for position, token in enumerate(tokens)]
        assert nmse(np.array(logits), their_logits(reference, TOKENS)) <= 1e-5

    @pytest.mark.heavy
    def test_gradients_of_packed_examples(self, folder, reference, monkeypatch):
        source = open_model(folder, progress=False)
        texts, weights = (TOKENS[:38], TOKENS[:-23:-1]), random_adapter(source, EVERYTHING)
        rows = pack([Example(np.array(each), np.ones(len(each), bool)) for each in texts], 64)
        their_loss, theirs = their_gradients(reference, source, weights, rows)
        for saving, stretch in ((Saving.NOTHING, 64), (Saving.STRETCHES, 32)):
            monkeypatch.setattr("shadegrad.train.loss._STRETCH_TOKENS", stretch)
            loss, ours = our_gradients(source, weights, rows, saving)
            assert loss == pytest.approx(their_loss, rel=1e-5)
            for name, pair in theirs.items():
                for got, wanted in zip(ours[name], pair, strict=True):
                    assert wanted.any() and nmse(got, wanted) <= 1e-8, (name, saving)

    @pytest.mark.heavy
    def test_llama_cpp_runs_our_model_and_adapter(self, folder, llama_results, tmp_path, monkeypatch):
        folder = self.save(tmp_path, **self.for_llama_cpp) if self.for_llama_cpp else folder
        path, adapter = (
            write_gguf(folder, tmp_path / "m.gguf", "f32", progress=False).path,
            tmp_path / "a.gguf",
        )
        model, (tokens, plain) = load(path), llama_results(path, TEXT)
        assert model.tokenizer.encode(TEXT) == tokens
        assert nmse(model.logits(tokens), plain) <= 1e-5
        assert nmse(model.logits(tokens), load(folder).logits(tokens)) <= 1e-7
        # Only with a head of its own does a base take adapters of the head and the embedding.
        with monkeypatch.context() as patch:
            patch.setattr(type(open_model(folder, progress=False).hparams), "gguf_needs_head", True)
            untied = write_gguf(folder, tmp_path / "untied.gguf", "f32", progress=False).path
        source = open_model(path, progress=False)
        write_gguf_adapter(random_adapter(source, EVERYTHING), source, adapter)
        _, adapted = llama_results(untied, TEXT, "--lora", adapter)
        assert nmse(plain, adapted) > 1e-3
        assert nmse(load(path, lora=adapter).logits(tokens), adapted) <= 1e-5
        # It asserts the types of some tensors only as it runs.
        quantized = write_gguf(path, tmp_path / "q.gguf", "q8_0", progress=False).path
        assert nmse(llama_results(quantized, TEXT)[1], plain) < 0.1

    @pytest.mark.heavy
    @pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
    def test_peft_runs_our_adapter(self, folder, reference, tmp_path):
        source = open_model(folder, progress=False)
        write_peft_adapter(random_adapter(source, EVERYTHING), source, tmp_path)
        adapted = importlib.import_module("peft").PeftModel.from_pretrained(
            transformers_model(folder), tmp_path
        )
        self.assert_adapted_alike(folder, reference, adapted, tmp_path)

    @pytest.mark.heavy
    def test_we_run_pefts_adapter(self, folder, reference, tmp_path):
        peft = importlib.import_module("peft")
        importlib.import_module("torch").manual_seed(0)
        config = peft.LoraConfig(r=_RANK, lora_alpha=2, target_modules="all-linear", init_lora_weights=False)
        adapted = peft.get_peft_model(transformers_model(folder), config)
        adapted.save_pretrained(tmp_path)
        self.assert_adapted_alike(folder, reference, adapted, tmp_path)
        # A run that goes on from it writes it back, with what `all` leaves out, such as routers.
        source = open_model(folder, progress=False)
        write_peft_adapter(read_adapter(tmp_path, source), source, tmp_path / "back")
        back = peft.PeftModel.from_pretrained(transformers_model(folder), tmp_path / "back")
        assert nmse(their_logits(back, TOKENS), their_logits(adapted, TOKENS)) <= 1e-9

    @staticmethod
    def assert_adapted_alike(folder, reference, adapted, adapter):
        theirs = their_logits(adapted, TOKENS)
        assert nmse(their_logits(reference, TOKENS), theirs) > 1e-3
        assert nmse(load(folder, lora=adapter).logits(TOKENS), theirs) <= 1e-5
