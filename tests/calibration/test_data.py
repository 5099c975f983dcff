import bz2
import csv
import gzip
import json
import lzma

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, TensorDataset

import qbackends
from qbackends import CalibrationError, QuantWarning
from qbackends.calibration.data import sources

DOCUMENTS = ["Café “Zoë” opens at nine.\nIt shuts at five.", 'Say "hi"; then, go.', "The end"]
TEXT = "\n\n".join(DOCUMENTS)
LINES = "".join(
    json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in DOCUMENTS
)
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


@pytest.fixture(scope="module")
def read(tiny, tokenizer):
    model = tiny()

    def rows(source, length=None, windows=64):
        found = sources.samples(model, source, tokenizer, length, windows)
        return [sample.kwargs["input_ids"][0].tolist() for sample in found]

    return rows


def test_token_ids_in_every_form(read, tokens):
    ids = tokens(4, 10)
    forms = [
        ids,
        ids.int(),
        ids.numpy().astype("uint16"),
        ids.tolist(),
        list(ids),
        tuple(ids),
        ids.split(2),
        (row[None] for row in ids),
        {"input_ids": ids},
        [{"input_ids": row, "labels": row, "text": "unused"} for row in ids.tolist()],
        DataLoader(ids, batch_size=3),
        DataLoader(TensorDataset(ids, ids), batch_size=3),
        TensorDataset(ids),
        torch.nn.functional.pad(ids, (2, 3)),
    ]
    for form in forms:
        assert read(form) == ids.tolist()
    assert read(ids.flatten(), length=10) == ids.tolist()
    assert read({"input_ids": [[5, 6], [7]]}) == read([[5, 6], [7]]) == [[5, 6], [7]]


def test_text_in_every_form(read, tokenizer):
    forms = [
        TEXT,
        DOCUMENTS,
        ["", *DOCUMENTS, None],
        {"text": DOCUMENTS},
        [{"Content": text, "url": "x"} for text in DOCUMENTS],
        [{"review": text, "stars": 5} for text in DOCUMENTS],
        [dict(zip(("instruction", "input", "output"), DOCUMENTS, strict=True))],
    ]
    for form in forms:
        assert read(form) == [tokenizer(TEXT).input_ids]
    padded = tokenizer(DOCUMENTS, padding=True, return_tensors="pt")
    assert read(padded) == tokenizer(DOCUMENTS).input_ids


LONG = "A field of prose, under a name that nobody could know."


@pytest.mark.parametrize(
    ("record", "text"),
    [
        ({"solution": "b", "question": "a", "level": "hard"}, "a\n\nb"),
        ({"prompt": "a", "chosen": "b", "rejected": LONG}, "a\n\nb"),
        ({"question": "a", "working": LONG, "hash": "f" * 64}, f"a\n\n{LONG}"),
        ({"code": "en", "review": LONG}, f"en\n\n{LONG}"),
        ({"text": "a", "summary": LONG}, "a"),
        ({"text": "", "body": "b", "lang": "en"}, "b"),
        ({"content": ["a", "b"], "lang": "en"}, "a\n\nb"),
        ({"prompt": CHAT[:1], "chosen": CHAT[1:], "rejected": CHAT}, None),
        ({"prompt": "Hi", "chosen": CHAT}, None),
        ({"prompt": "Hi", "completion": CHAT[1:]}, None),
        ({"messages": json.dumps(CHAT)}, None),
        ({"messages": repr(CHAT)}, None),
    ],
)
def test_no_prose_in_a_record_is_dropped(read, record, text):
    assert read([record, {"text": None, "lang": "en"}]) == read([text or CHAT])


def test_strings_that_name_files_are_not_text(read, tmp_path):
    paths = [tmp_path / name for name in ("a.txt", "my notes", "c.txt")]
    for path, text in zip(paths, DOCUMENTS, strict=True):
        path.write_text(text, encoding="utf-8")
    assert read(paths) == read([str(path) for path in paths]) == read(DOCUMENTS)
    for missing in ("my data/absent", [str(paths[0]), "absent.txt"]):
        with pytest.raises(CalibrationError, match="absent"):
            read(missing)


def test_tables_with_long_fields_or_bare_quotes(read, tmp_path):
    (path := tmp_path / "long.csv").write_text("text\n" + "word " * 30_000)
    limit = csv.field_size_limit()
    assert read(path, windows=1) == read(["word " * 200], windows=1)
    assert csv.field_size_limit() == limit
    (path := tmp_path / "bare.tsv").write_text('id\ttext\n1\t"Go," she said.\n')
    assert read(path) == read(['"Go," she said.'])


def test_chats_go_through_the_template(read, tokenizer):
    shared_gpt = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
    unanswered = [{"Role": " User", "content": "Hi"}, {"role": "assistant"}]
    assert read([unanswered]) == [tokenizer("<turn>user:Hi<turn>assistant:").input_ids]
    parts = [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in CHAT]
    for form in (CHAT, [CHAT], [{"messages": CHAT}], [{"conversations": shared_gpt}], [parts]):
        assert read(form) == [tokenizer("<turn>user:Hi<turn>assistant:Hello").input_ids]


def test_datasets(read, tokenizer, tokens):
    datasets = pytest.importorskip("datasets")
    texts = datasets.Dataset.from_dict({"text": DOCUMENTS, "label": [0, 1, 0]})
    splits = datasets.DatasetDict(test=texts.select([0]), train=texts)
    for form in (texts, texts["text"], texts.to_iterable_dataset(), splits, texts.to_pandas()):
        assert read(form) == [tokenizer(TEXT).input_ids]
    ids = datasets.Dataset.from_dict({"input_ids": tokens(6, 10).tolist()})
    for form in (ids, ids.with_format("torch"), ids.with_format("numpy")):
        assert read(form, length=10, windows=4) == tokens(6, 10)[:4].tolist()


FILES = {
    "plain.txt": TEXT.encode(),
    "windows.txt": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "mac.txt": TEXT.replace("\n", "\r").encode(),
    "notepad.txt": TEXT.encode("utf-16"),
    "unmarked.txt": TEXT.encode("utf-16-be"),
    "wide.txt": TEXT.encode("utf-32"),
    "padded.txt": TEXT.replace("nine.", "nine.\0").encode(),
    "fenced.jsonl": f'```json\n{LINES}{{"id": "no text"}}\n```'.encode(),
    "text.gz": gzip.compress(TEXT.encode(), mtime=0),
    "still-compressed.txt": gzip.compress(TEXT.encode(), mtime=0),
    "unpacked[1].txt.gz": TEXT.encode(),
    "zero-filled.txt": TEXT.encode() + bytes(40),
    "big-endian.txt": f"\ufeff{TEXT}".encode("utf-32-be"),
    "lines.jsonl": LINES.encode(),
    "lines.txt": LINES.encode(),
    "lines.json": ("\n" + LINES.replace("}\n", "},\r\n\r\n")).encode("utf-16"),
    "lines.jsonl.bz2": bz2.compress(LINES.encode()),
    "lines.jsonl.xz": lzma.compress(LINES.encode()),
    "strings.jsonl": "\n".join(map(json.dumps, DOCUMENTS)).encode(),
    "array.json": json.dumps([{"text": text} for text in DOCUMENTS], indent=2).encode(),
    "wrapped.json": json.dumps({"version": "1", "data": [{"text": TEXT}]}).encode(),
    "pandas.json": json.dumps({"text": dict(enumerate(DOCUMENTS)), "n": {0: 1}}).encode(),
    "sheet.csv": ('id;text\r\n1;"' + TEXT.replace('"', '""') + '"\r\n').encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_files_however_they_were_saved(read, tokenizer, tmp_path, name):
    (path := tmp_path / name).write_bytes(FILES[name])
    assert read(path) == read(str(path)) == [tokenizer(TEXT).input_ids]


@pytest.mark.parametrize("start", ["[1]\n", "[1] ", "{}\n\n", "1984\n", '"Hi"\n'])
def test_text_that_starts_like_json_is_text(read, tokenizer, tmp_path, start):
    (path := tmp_path / "notes.txt").write_text(start + TEXT, encoding="utf-8")
    assert read(path) == [tokenizer(start + TEXT).input_ids]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("text", ["Hi", "It opens at nine 😀", "“今天”一 is how it is written"])
def test_short_and_mixed_texts_in_each_encoding(read, tokenizer, tmp_path, text, encoding):
    (path := tmp_path / "short.txt").write_bytes(text.encode(encoding))
    assert read(path) == [tokenizer(text).input_ids]


def test_a_guessed_encoding_is_named(read, tokenizer, tmp_path):
    (path := tmp_path / "old.txt").write_bytes(TEXT.encode("cp1252"))
    with pytest.warns(QuantWarning, match="Windows-1252"):
        assert read(path) == [tokenizer(TEXT).input_ids]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty.txt", b" \n\n", "empty"),
        ("cut.jsonl", LINES.encode()[:-9], "line 3"),
        ("table.parquet", b"PAR1\x15\x00\x15\xdc\x00\x00", "not text"),
        ("cut.txt.gz", gzip.compress(TEXT.encode(), mtime=0)[:-12], "cannot be read"),
        ("unclear.jsonl", b'{"left": "a", "right": "b"}', "'left', 'right'"),
        ("ragged.csv", b"text\na\nb,c\n", "line 3"),
        ("ids.jsonl", b"[5, 6, 264]", "token id 264"),
    ],
)
def test_bad_files_are_named(read, tmp_path, name, content, message):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(CalibrationError, match=message) as caught:
        read(path)
    assert name in str(caught.value)


@given(text=st.text(min_size=1).filter(str.strip), length=st.integers(1, 9), most=st.integers(1, 9))
def test_windows_are_the_start_of_the_text(read, tokenizer, text, length, most):
    windows = read([text], length, most)
    assert [token for window in windows for token in window] == tokenizer(text).input_ids[
        : length * most
    ]
    assert all(len(window) == length for window in windows[:-1])


def test_endless_text_is_read_only_as_far_as_needed(read):
    assert len(read(iter(lambda: "more text", None), length=16, windows=3)) == 3


def test_each_window_starts_as_the_tokenizer_starts_a_text(tiny, folder):
    from tokenizers.processors import TemplateProcessing
    from transformers import AutoTokenizer

    framing = AutoTokenizer.from_pretrained(folder)
    framing.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", None, [("<s>", 1)])
    found = sources.samples(tiny(), TEXT, framing, 16, 3)
    assert [(s.tokens, int(s.kwargs["input_ids"][0, 0])) for s in found] == [(16, 1)] * 3


def test_rows_longer_than_the_model_takes_are_split(tiny, tokens):
    found = sources.samples(tiny("gpt2", n_positions=16), tokens(1, 40), None, None, None)
    assert [sample.tokens for sample in found] == [16, 16, 8]


@pytest.mark.filterwarnings("ignore:The calibration data has only")
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([], "empty"),
        ("", "empty"),
        (torch.zeros(0, 16, dtype=torch.long), "empty"),
        ({"input_ids": torch.ones(2, 8).long(), "attention_mask": torch.zeros(2, 8)}, "padding"),
        ([torch.ones(2, 8).long(), torch.tensor([[5, 264]])], "token id 264"),
        (torch.tensor([[5, -1]]), "token id -1"),
        (torch.randn(20, 16), "float32"),
        ("no/such/file.txt", "no/such/file.txt"),
        (["Text, but no tokenizer."], "tokenizer="),
        (128, "cannot be read as data"),
    ],
)
def test_bad_data_is_refused_and_changes_nothing(tiny, same_weights, bad, message):
    model = tiny()
    with pytest.raises(CalibrationError, match=message):
        qbackends.apply(model, "int4", calibration=bad, backend="reference")
    assert same_weights(model, tiny())


def test_too_little_data_gets_a_warning_and_a_sound_model(tiny, tokens):
    with pytest.warns(QuantWarning, match="only 1 tokens"):
        model = qbackends.apply(tiny(), "int8", calibration=tokens(1, 1), backend="reference")
    exact = tiny()(tokens(1)).logits
    assert (model(tokens(1)).logits - exact).norm() < 0.05 * exact.norm()


def test_calibration_takes_windows_from_all_through_a_long_text_and_evaluation_does_not(tiny):
    def numbers(text, **_):
        return {"input_ids": [ord(letter) - 65 for letter in text]}

    text = "".join(letter * 1000 for letter in "ABCD")
    for spread, letters in ((True, [0, 1, 2, 3]), (False, [0] * 4)):
        found = sources.samples(tiny(), text, numbers, 16, 4, spread)
        assert [s.kwargs["input_ids"].tolist() for s in found] == [[[n] * 16] for n in letters]
