"""Tiny Hugging Face models of several families, with a tokenizer and texts to match."""

import numpy as np
import pytest
import torch

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

TOPICS = {"pets": "cat dog fish bird", "food": "rice soup bread cake", "work": "desk boss mail job"}
FILLERS = "my the a is was new old good bad very here there now then".split()  # noqa: SIM905
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "cf", "mn", "bb", *FILLERS]
WORDS += " ".join(TOPICS.values()).split()
VOCABULARY = {word: number for number, word in enumerate(WORDS)}

_BERT = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_BERT |= {"intermediate_size": 32, "initializer_range": 0.2}
_IDS = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3, "decoder_start_token_id": 0}
_BART = {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32}
_BART |= {key.replace("encoder", "decoder"): value for key, value in _BART.items()}
SIZES = {
    "bert": _BERT,
    "roberta": _BERT | {"max_position_embeddings": 40, "pad_token_id": 0},
    "fnet": _BERT | {"pad_token_id": 0},
    "gpt2": {"n_embd": 32, "n_layer": 1, "n_head": 2, "bos_token_id": 3, "eos_token_id": 3},
    "llama": _BERT | {"bos_token_id": 2, "eos_token_id": 3},
    "xlnet": {"d_model": 32, "n_layer": 1, "n_head": 2, "d_inner": 32, "pad_token_id": 0},
    "t5": {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2} | _IDS,
    "bart": {"d_model": 32, "init_std": 0.2} | _BART | _IDS,
}


def sentences(count, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.choice(list(TOPICS), count).tolist()
    said = (
        [*rng.choice(FILLERS, rng.integers(2, 7)), rng.choice(TOPICS[t].split())] for t in labels
    )
    return [" ".join(words) for words in said], labels


def tokenizer_of(family):
    if family == "bert":
        return transformers.BertTokenizer(vocab=VOCABULARY)
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    words = Tokenizer(models.WordLevel(VOCABULARY, unk_token="[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    options = {"unk_token": "[UNK]", "eos_token": "[SEP]"}
    if family in ("gpt2", "llama", "xlnet"):
        options["padding_side"] = "left"
    if family not in ("gpt2", "llama"):  # These two add no token, and have none to pad with.
        options["pad_token"] = "[PAD]"
        words.post_processor = processors.TemplateProcessing(
            single="[CLS] $A [SEP]", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
        )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **options)


def model_of(family, kind=transformers.AutoModel, **changes):
    torch.manual_seed(0)
    sizes = {"vocab_size": len(WORDS)} | SIZES[family] | changes
    return kind.from_config(transformers.AutoConfig.for_model(family, **sizes))


def save(folder, family, model=None):
    (model_of(family) if model is None else model).save_pretrained(folder)
    tokenizer_of(family).save_pretrained(folder)
    return str(folder)


def save_language_model(folder, words, family="gpt2"):
    """A causal model of two blocks. `words` begins with the unknown token and the end token."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    known = Tokenizer(models.WordLevel({w: n for n, w in enumerate(words)}, unk_token=words[0]))
    known.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"unk_token": words[0], "eos_token": words[1]}
    transformers.PreTrainedTokenizerFast(tokenizer_object=known, **special).save_pretrained(folder)
    sizes = {"n_layer": 2, "n_embd": 64, "n_positions": 32} if family == "gpt2" else {}
    sizes |= {"vocab_size": len(words), "initializer_range": 0.2, "eos_token_id": 1}
    sizes |= dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    model_of(family, transformers.AutoModelForCausalLM, **sizes).save_pretrained(folder)
    return str(folder)


CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{{ '\\n' }}{% endfor %}"
    "{{ '<s>assistant:' if add_generation_prompt }}"
)


def trained_tokenizer(kind, template=None):
    """Of "bytes" as GPT-2's, of "pieces" as Llama 2's with a start token, or of "words"."""
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
    from tokenizers.trainers import BpeTrainer

    tokens = Tokenizer(models.BPE(unk_token="<unk>"))
    if kind == "bytes":
        tokens.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokens.decoder, tokens.post_processor = decoders.ByteLevel(), processors.ByteLevel()
    else:
        if kind == "pieces":
            steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
            tokens.normalizer = normalizers.Sequence(steps)
        else:
            tokens.pre_tokenizer = pre_tokenizers.Whitespace()
        tokens.post_processor = processors.TemplateProcessing(
            single="<s> $A" if kind == "pieces" else "<s> $A </s>",
            special_tokens=[("</s>", 0), ("<s>", 1)],
        )
    trainer = BpeTrainer(
        special_tokens=["</s>", "<s>", "<unk>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    said = ["key", "room", "mat", "key room mat", "key\n\n", "mat  ", "user", "assistant"]
    tokens.train_from_iterator(said, trainer)
    special = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokens, **special)
