"""How a run reads its sites' files. It keeps the rules that it began with, whatever the release.

Otherwise a stored run could get other samples, or mean other rows by the names in its ledger.
"""

from dataclasses import dataclass, fields

READER_VERSION = 3
"""What a new run stores. Formats 1 and 2 have version 1, and format 3 has version 2."""


@dataclass(frozen=True)
class ReaderRules:
    """Each way in which releases differ in reading. A new run follows all of these rules."""

    refuses_other_encodings: bool = True
    """Without it, a file that is not Unicode is read as Windows-1252."""
    votes_on_separator: bool = True
    """A table with no header gets the separator that fits most of its rows."""
    keeps_spaces_in_quotes: bool = True
    doubts_quotes: bool = True
    """A quote that seems to swallow the rows below it is refused."""
    reads_parquet_index: bool = True
    knows_trailing_minus: bool = True
    """A column of cells such as "1.5-" holds faulty numbers, and not categories."""
    refuses_odd_cells: bool = True
    """These are a NUL in a text, a list as a text, and an empty label in a Hugging Face set."""
    doubts_labels: bool = True
    """Labels are refused if they look like ids or lists, or differ in invisible characters."""
    drops_label_exponents: bool = True
    maps_labels_at_any_sign: bool = True
    """Any "=" in an entry of `data.label-map` may be the one that maps, and not only the first."""
    skips_hidden_labels: bool = True
    """A test part whose labels are all one placeholder is not used."""
    finds_nested_parts: bool = True
    """A part may lie in shards, below "data", or in a further folder of its own name."""
    finds_sites_in_any_format: bool = True
    refuses_parts_as_clients: bool = True
    refuses_masks: bool = True
    names_by_side_ids: bool = True
    """The samples of an archive or a Hugging Face set go by the ids beside their inputs."""
    requires_id_column: bool = True
    """Without it, an unnamed index serves if a table lacks `data.id-column`."""
    takes_models_class_order: bool = True
    refuses_partial_models: bool = True
    """A text model's folder must have its tokenizer and its embeddings."""
    pads_harmlessly: bool = True
    """Texts are padded on the side that leaves their logits unchanged."""
    scales_last_layer_only: bool = True
    """Without it, `finetune.head-gain` scales the head's frozen copy too."""
    traces_any_text_model: bool = True
    """The tracer's noise reaches the embeddings of T5, BART and XLNet."""
    keeps_text_as_written: bool = True
    """Without it, a language model's cells are trimmed, and an answer is tokenized by itself."""
    reads_standard_json: bool = True
    """Without it, pandas reads JSON, which takes a trailing comma and no number over 64 bits."""
    refuses_totals: bool = True
    squashes_pictures: bool = True
    """Without it, a pretrained image model sees only the middle of an array that is not square."""
    refuses_unused_settings: bool = True
    """A run is also refused if its model cannot be exported, or a site's tokenizer differs."""


_BY_VERSION = {
    1: ReaderRules(*(False for _ in fields(ReaderRules))),
    2: ReaderRules(
        refuses_other_encodings=False,
        keeps_text_as_written=False,
        reads_standard_json=False,
        refuses_totals=False,
        squashes_pictures=False,
        refuses_unused_settings=False,
    ),
}
NEWEST_RULES = ReaderRules()


def rules_of(version: int) -> ReaderRules:
    """Return the rules of a run whose schema has this `reader_version`."""
    return _BY_VERSION.get(version, NEWEST_RULES)
