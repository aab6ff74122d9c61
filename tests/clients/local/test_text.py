"""Each family of transformers, against what `transformers` and peft give for its export."""

from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from clients.common.errors import InputError
from clients.local.text import text_classifier
from clients.protocol.data_settings import FinetuneSettings
from clients.protocol.reader_rules import READER_VERSION, rules_of
from tests.exact_sites import manual_code
from tests.tiny_transformers import SIZES, TOPICS, model_of, peft, save, sentences, transformers

TEXTS = [*sentences(12)[0], "", "my [SEP] cat", "old dog " * 80]
TARGETS = {"fnet": ["dense"], "xlnet": ["layer_1"]}
CLASSIFIER = transformers.AutoModelForSequenceClassification


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda family: save(tmp_path_factory.mktemp(family), family))


def build(folder, family="bert", reader_version=READER_VERSION, **finetune):
    torch.manual_seed(0)
    settings = FinetuneSettings(**{"targets": TARGETS.get(family, [])} | finetune)
    return text_classifier(str(folder), 3, settings, rules_of(reader_version)).eval()


@torch.no_grad()
def as_if_trained(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += torch.randn_like(parameter) * (0.3 * parameter.std() + 1e-3)
    return model


@torch.no_grad()
def one_by_one(network, tokenizer, texts):
    batches = (tokenizer(text, truncation=True, return_tensors="pt") for text in texts)
    return torch.cat([network.eval()(**batch).logits for batch in batches])


def adapter_as_the_manual_loads_it(base, export):
    code = manual_code("data.md", "PeftModel")
    names = {"BASE": base}
    exec(code.replace('"intents/', f'"{export}/'), names)
    return names["model"]


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4 * float(theirs.abs().max()))


@pytest.mark.parametrize("family", SIZES)
@torch.no_grad()
def test_a_texts_logits_and_its_tracer_do_not_depend_on_its_batch(folder_of, family):
    model, shift = build(folder_of(family), family), torch.randn(len(TEXTS), 8)
    plain, shifted = model(TEXTS), model(TEXTS, shift)
    assert_close(plain, torch.cat([model([text]) for text in TEXTS]))
    assert_close(
        shifted, torch.cat([model([t], s[None]) for t, s in zip(TEXTS, shift, strict=True)])
    )
    assert ((shifted - plain).abs().amax(dim=1) > 1e-3 * plain.abs().max()).all()


@pytest.mark.parametrize("family", SIZES)
@torch.no_grad()
def test_the_head_gain_does_not_change_the_first_logits(folder_of, family):
    plain, fast = (build(folder_of(family), family, head_gain=gain) for gain in (1, 160))
    assert_close(fast(TEXTS), plain(TEXTS))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in SIZES),
        ("bert", {"max_tokens": 6, "mode": "head"}),
        ("bart", {"mode": "full"}),
        ("t5", {"reader_version": 1}),
    ],
)
@torch.no_grad()
def test_the_export_gives_the_runs_logits(folder_of, tmp_path, family, options):
    model = as_if_trained(build(folder_of(family), family, head_gain=160, **options))
    texts = [*TEXTS[:12], TEXTS[-1]]
    ours = model(texts)
    folders = model.save_folders(tmp_path, list(TOPICS))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    loaded = [CLASSIFIER.from_pretrained(tmp_path / "model")]
    if tmp_path / "adapter" in folders:
        loaded.append(adapter_as_the_manual_loads_it(folder_of(family), tmp_path))
    assert len(loaded) == (1 if "mode" in options else 2)
    for theirs in loaded:
        assert list(theirs.config.id2label.values()) == list(TOPICS)
        assert_close(ours, one_by_one(theirs, tokenizer, texts))
        if family != "fnet":  # It has no attention mask, so padding always changes its outputs.
            batch = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
            assert_close(ours, theirs(**batch).logits)


@torch.no_grad()
def test_a_run_begun_in_format_2_goes_on_padding_as_its_tokenizer_says(folder_of):
    model, texts = build(folder_of("gpt2"), reader_version=1), TEXTS[:8]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder_of("gpt2"), pad_token="[SEP]")
    on_the_left = model.network(**tokenizer(texts, padding=True, return_tensors="pt")).logits
    assert_close(model(texts), on_the_left)
    assert not torch.allclose(build(folder_of("gpt2"))(texts), on_the_left, atol=1e-3)


@pytest.mark.parametrize("targets", ["all-linear", r".*\.(query|key)"])
def test_all_linear_and_a_pattern_choose_the_layers_that_they_do_in_peft(tmp_path, targets):
    base = save(tmp_path / "base", "bert", model_of("bert", transformers.AutoModelForMaskedLM))
    model = as_if_trained(build(base, targets=targets))
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=targets)
    theirs = peft.get_peft_model(CLASSIFIER.from_pretrained(base), config)
    # The checkpoint has no pooler, so that is trained whole, and saved with the adapter.
    expected = [name for name in theirs.targeted_module_names if "pooler" not in name]
    assert model.network.targeted_module_names == expected != []
    ours = model(TEXTS[:12]).detach()
    model.save_folders(tmp_path, list(TOPICS))
    adapted = adapter_as_the_manual_loads_it(base, tmp_path)
    assert_close(ours, one_by_one(adapted, model.batcher.tokenizer, TEXTS[:12]))


@pytest.mark.parametrize("family", ["bert", "roberta", "gpt2", "t5", "bart", "xlnet"])
def test_a_model_without_its_tokenizer_is_refused(tmp_path, family):
    model_of(family).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="it has no tokenizer"):
        build(tmp_path, family)


def test_weights_that_transformers_would_pass_over_are_refused(tmp_path):
    file = f"{save(tmp_path, 'bert')}/model.safetensors"
    save_file({f"module.{name}": value for name, value in load_file(file).items()}, file)
    with pytest.raises(InputError, match=r"its weights do not fit its config\.json"):
        build(tmp_path)
