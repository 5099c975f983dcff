"""Data that could be misread, that is malformed, or that is too large."""

import gzip
import json
import re
import shutil
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import qbackends
from qbackends import CalibrationError, QuantWarning, UsageError
from qbackends.calibration.data import files, sources
from qbackends.calibration.data.batches import Batch
from qbackends.cli import app

ONE, TWO = "The cafe opens at nine.", "It shuts at five."
BOTH = f"{ONE}\n\n{TWO}"
ROWS = f"101,{ONE}\n102,{TWO}\n"
LINE = json.dumps({"text": ONE}) + "\n"
pytestmark = pytest.mark.filterwarnings("error::qbackends.QuantWarning")


@pytest.fixture(scope="module")
def read(tiny, tokenizer):
    """The text that the model would be given."""
    model = tiny()

    def text(source, length=None, windows=64):
        found = sources.samples(model, source, tokenizer, length, windows)
        return "".join(tokenizer.decode(sample.kwargs["input_ids"][0]) for sample in found)

    return text


@pytest.fixture
def write(tmp_path):
    def file(name, text):
        content = text.encode()
        (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
        return tmp_path / name

    return file


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("header", ["id,text", "ID, Review", "number,text"])
@pytest.mark.parametrize(
    "title",
    [
        "Survey export,\n",
        "Survey export\n",
        ",Survey export\n",
        '"Survey export; May",\n,\n\n# Source: a form\n',
    ],
)
def test_rows_above_the_header_are_skipped(read, write, title, header, delimiter):
    path = write("a.csv", f"{title}{header}\n{ROWS}".replace(",", delimiter))
    with pytest.warns(QuantWarning, match=f"found on line {len(title.splitlines()) + 1}"):
        assert read(path) == BOTH


def test_a_title_above_one_column(read, write):
    with pytest.warns(QuantWarning, match="line 2"):
        assert read(write("a.csv", f"Survey export\ntext\n{ONE}\n{TWO}")) == BOTH


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (f"\n,\n  \nid,text\n{ROWS}", BOTH),
        ("\n" * 99 + f"id;text\n{ROWS}".replace(",", ";"), BOTH),
        (f"sep=|\nid|text\n{ROWS}".replace(",", "|"), BOTH),
        (f",review\n{ROWS}", BOTH),
        (f"{ONE}\n{TWO}\n", BOTH),
        (f"What did you think of the cafe and of its hours?\n{ONE}\n{TWO}\n", BOTH),
        (f"content,type\n{ONE},text\n{TWO},text\n", BOTH),
        (f"id,review\n1,10/10\n2,{ONE}\n", f"10/10\n\n{ONE}"),
        ('review\n"See\nid,text\nabove"\n', "See\nid,text\nabove"),
        ("word\napple\ntext\n", "apple\n\ntext"),
        ("text\n1\n2\n", "1\n\n2"),
        ("prompt,answer\n1+1,2\n", "1+1\n\n2"),
        (f"tweet,target\n{ONE},1\n", f"1\n\n{ONE}"),
    ],
)
def test_tables_that_need_no_remark(read, write, content, text):
    assert read(write("a.csv", content)) == text


@pytest.mark.parametrize(
    "content",
    [
        ROWS,
        "101\n102\n",
        f"Survey export,\nwho,comment\nAnn Lee,{ONE}\n",
        f"Survey export\nwho,comment\n{ROWS}",
        f"Survey export\nwho;comment\n{ROWS.replace(',', ';')}",
        f"Summary,\nnumber,text\n{ROWS}",
        f"Exported,today\nwho,comment\n{ROWS}",
        "Survey export,\n" * 100 + f"id,text\n{ROWS * 50}",
        "id,stars\n1,5\n2,4\n",
        "id,target\n1,0\n2,1\n",
        "id,review,mood\n1,,pos\n2,,neg\n3,,pos\n",
        "user\nu-17\n5f2b0c1e-9a7d-4c33-8e55-0123456789abcdef\n",
    ],
)
def test_a_table_whose_text_is_not_found_is_refused_with_its_line(read, write, content):
    with pytest.raises(CalibrationError, match=r"(?i)line 1\b") as caught:
        read(write("a.csv", content))
    assert "a.csv" in str(caught.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"Survey export\n{LINE}", "line 1"),
        (f'{{"version": "1.0"}}\n{LINE}', "'version'"),
        (f'{LINE}{{"lang": "en"}}', "'lang'"),
        (f'{{"source": "{ONE}", "lang": "en"}}', "'lang'"),
        ('{"id": 1, "ratings": [4, 5, 4]}', "'input_ids'"),
        ('{"users": ["u1", "u2"]}', "'users'"),
        ('{"text": 5}', "as a string"),
        ('{"text": "a", "input_ids": "5 6"}', "must hold token ids"),
    ],
)
def test_records_whose_text_is_not_found_are_refused(read, write, content, message):
    with pytest.raises(CalibrationError, match=message):
        read(write("a.jsonl", content))


@pytest.mark.parametrize("name", ["input_ids", "tokens", "token_ids", "ids", "data"])
def test_token_ids_under_their_usual_names(read, name):
    assert read([{name: [50, 60]}]) == read([[50, 60]])


@pytest.mark.parametrize(
    "text",
    [
        '[1] "A title"',
        '[1] "A title"\n[2] "Another"\n',
        f'[1] "A title"\n{ONE}',
        f"[1] [2] {ONE}",
        f'[]\n"Go," she said. {ONE}',
        f"[1]\n[see below]\n{ONE}",
        "[" * 5000,
    ],
    ids=lambda text: text[:24],
)
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl.txt", "a"])
def test_text_that_starts_as_json_is_text(read, write, name, text):
    assert read(write(name, text)) == text


@pytest.mark.parametrize("good", [1, 2, 16])
def test_naming_it_txt_works_where_that_is_advised(read, write, good):
    text = LINE * good + '{"Prose" follows'
    with pytest.raises(CalibrationError, match=r"name it \.txt"):
        read(write("a.jsonl", text))
    with pytest.warns(QuantWarning, match=f"line {good + 1} is not"):
        assert read(write("a.txt", text)) == text


def test_long_json_lines_in_a_txt_stay_json_when_damaged(read, write):
    path = write("a.txt", LINE * 17 + '{"text": "cut')
    assert read(path, len(ONE), 1) == ONE
    with pytest.raises(CalibrationError, match=r"line 18 .* remove it\.$"):
        read(path)


@pytest.mark.parametrize("content", [[1, 2], [None], [["a"]], [{"text": 5}]])
def test_a_chat_whose_content_is_not_text(read, content):
    chat = [{"role": "user", "content": content}]
    for form in (chat, [{"messages": chat}], [{"messages": json.dumps(chat)}]):
        with pytest.raises(CalibrationError, match="Make the content a string"):
            read(form)


def test_fields_that_do_not_match_the_token_ids():
    model = torch.nn.Sequential(torch.nn.Embedding(8, 4))
    assert sources.samples(model, {"input_ids": [1, 2], "labels": []}, None, None, 1)[0].tokens == 2
    with pytest.raises(CalibrationError, match="'attention_mask' has the shape"):
        sources.samples(model, {"input_ids": [1, 2], "attention_mask": [1]}, None, None, 1)


def nested(value, depth, wrap=lambda inner: [inner]):
    for _ in range(depth):
        value = wrap(value)
    return value


def test_deep_nesting(read, write):
    (loop := []).append([1, loop])
    deep = nested(5, 5000)
    for form in (
        deep,
        loop,
        nested(ONE, 300),
        [[5, nested(5, 200_000)]],
        nested(ONE, 5000, lambda inner: {"data": inner}),
        {"input_ids": deep},
        [{"role": "user", "content": {"a": deep}}],
        write("a.json", "[" * 5000),
        write("a.jsonl", "[" * 5000 + "]" * 5000),
        write("a.csv", 'text\n"[{""a"":' + "[" * 5000 + '"'),
    ):
        with pytest.raises(CalibrationError, match=r"nested|token ids"):
            read(form)
    assert read(nested(ONE, 200)) == ONE


def test_paths_that_cannot_exist(read):
    for path in ("a\0.txt", "~no-such-user/a.txt", "\ud800.txt"):
        with pytest.raises(CalibrationError, match="cannot be read"):
            read(path)


def test_a_vast_request_reads_small_data_and_refuses_large(read, write, monkeypatch):
    assert read(write("a.txt", BOTH), windows=10**30) == BOTH
    monkeypatch.setattr(sources, "MOST_TOKENS", 1000)
    chat = json.dumps([{"role": "user", "content": ONE}]) + "\n"
    for line in (ONE, LINE, chat, "[5, 6]\n"):
        path = write("a.txt", line * 501)
        with pytest.raises(CalibrationError, match=r"a\.txt.*fewer samples"):
            read(path, windows=10**9)
        assert read(path, 10, 2) == read(path, 10, None)[: len(read(path, 10, 2))]


def test_a_vast_length_on_a_model_with_no_limit(tiny, tokenizer, monkeypatch):
    monkeypatch.setattr("qbackends.calibration.data.text._MOST_LENGTH", 30)
    model = tiny("mamba")
    assert sources.samples(model, [[5, 6], ONE], tokenizer, 10**30, 1)[1].tokens == len(ONE)
    with pytest.raises(CalibrationError, match="shorter length"):
        sources.samples(model, BOTH, tokenizer, 10**9, 1)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("quantize {} out --calibration self --samples 1000000000", "fewer samples"),
        ("quantize {} out --calibration a.txt --length 1000000000", "2048 or less"),
        ("eval {} --data a.txt --length 1000000000", "2048 or less"),
    ],
)
def test_vast_requests_on_the_command_line(folder, write, monkeypatch, words, message):
    monkeypatch.chdir(write("a.txt", BOTH).parent)
    error = CliRunner().invoke(app, [word.format(folder) for word in words.split()]).exception
    assert isinstance(error, CalibrationError)
    assert message in str(error)


def test_evaluate_checks_its_amounts(tiny, tokens):
    for options in ({"samples": -1}, {"samples": "all"}, {"length": 1}, {"length": 2.5}):
        with pytest.raises(UsageError, match="Use an integer"):
            qbackends.evaluate(tiny(), tokens(2), **options)
    assert qbackends.evaluate(tiny(), list(tokens(3, 5)), samples=0).tokens == 3 * 4


def test_a_window_that_does_not_fit_in_memory(tiny, tokens):
    model = tiny()
    model.register_forward_pre_hook(lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(UsageError, match="shorter length"):
        qbackends.evaluate(model, tokens(1))


@pytest.mark.parametrize("remedy", ["folder", "ids"])
def test_the_remedies_for_a_missing_tokenizer(tiny, folder, write, tmp_path, remedy):
    tiny().save_pretrained(bare := tmp_path / "bare")
    words = ["eval", str(bare), "--data", str(write("a.jsonl", LINE))]
    message = str(CliRunner().invoke(app, words).exception)
    assert re.search("in the model's folder, or give token ids .* 'input_ids'", message)
    if remedy == "folder":
        shutil.copytree(folder, bare, dirs_exist_ok=True)
    else:
        write("a.jsonl", '{"input_ids": [5, 6, 7]}')
    assert CliRunner().invoke(app, words).exit_code == 0


@pytest.fixture
def small_limit(monkeypatch):
    monkeypatch.setattr(files, "_MOST_BYTES", 1000)
    monkeypatch.setattr(files, "_FIRST_VALUE", 100)


@pytest.mark.usefixtures("small_limit")
@pytest.mark.parametrize("name", ["a.json", "a.JSON", "a.json.gz", "a.jsonl", "a.txt", "a.gz"])
def test_the_limit_on_a_file(read, write, name):
    many = [{"text": ONE}] * 99
    for text in (json.dumps(many), json.dumps(many, indent=1), json.dumps({"text": ONE * 99})):
        with pytest.raises(CalibrationError, match=r"too large.*JSON Lines"):
            read(write(name, text))
    for line in (LINE, json.dumps({"text": ONE}, indent=1)):
        assert read(write(name, line * 99), len(ONE), 1) == ONE
        with pytest.warns(QuantWarning, match="Only the first"):
            assert set(read(write(name, line * 99)).split("\n\n")) == {ONE}


@pytest.mark.usefixtures("small_limit")
def test_long_lines_of_text_and_tables(read, write):
    assert read(write("a.txt", "Title\n" + ONE * 99), 100, 1) == ("Title\n" + ONE * 99)[:100]
    for cell in (ONE * 99, '"' + f"{ONE}\n" * 99 + '"'):
        with pytest.raises(CalibrationError, match="too large"):
            read(write("a.csv", f"text\n{cell}\n"))


NAMES = "text messages role content from value input_ids attention_mask labels prompt target 0 x"
KEYS = st.sampled_from(NAMES.split())
ATOMS = st.none() | st.booleans() | st.integers(0, 300) | st.integers() | st.floats() | KEYS
VALUES = st.recursive(
    ATOMS | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(KEYS, inner, max_size=3)
        | st.fixed_dictionaries({"role": inner, "content": inner})
        | st.fixed_dictionaries({"input_ids": inner}, optional={"attention_mask": inner})
    ),
    max_leaves=10,
)
FRAGMENTS = st.sampled_from([*NAMES.split(), *'[]{}",;|\t\n\r:1 \0', "[{", "sep=", "BZh9", "é"])
BYTES = (
    st.binary(max_size=40)
    | st.lists(FRAGMENTS, max_size=30).map(lambda parts: "".join(parts).encode())
    | st.lists(VALUES, max_size=3).map(lambda rows: "\n".join(map(json.dumps, rows)).encode())
)


@pytest.fixture(scope="module")
def outcome(tiny, tokenizer):
    """The samples, or our error. Any other exception fails the test."""
    model = tiny()

    def attempt(source):
        try:
            return sources.samples(model, source, tokenizer, 16, 4)
        except CalibrationError as error:
            return error

    return attempt


@settings(max_examples=300)
@given(value=VALUES)
def test_any_value_gives_samples_or_our_error(outcome, value):
    result = outcome([value])
    assert isinstance(result, CalibrationError) or isinstance(result[0], Batch)


@settings(max_examples=300)
@given(content=BYTES, suffix=st.sampled_from([".txt", ".json", ".csv", ".tsv"]))
def test_any_file_gives_samples_or_an_error_that_names_it(
    outcome, tmp_path_factory, content, suffix
):
    (path := tmp_path_factory.getbasetemp() / f"any{suffix}").write_bytes(content)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", QuantWarning)
        result = outcome(path)
    assert path.name in str(result) if isinstance(result, CalibrationError) else result
