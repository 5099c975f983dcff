"""The command ``qbackends eval``, which scores a model on a text."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from ..errors import UsageError
from .convert import Revision
from .printing import escape, plain_console


def evaluate(
    model: Annotated[str, typer.Argument(help="A folder or hub id, quantized or float.")],
    data: Annotated[Path, typer.Option("--data", "--text", help="A text or JSON Lines file.")],
    reference: Annotated[
        str | None, typer.Option(help="The float model that a quantized MODEL came from.")
    ] = None,
    scheme: Annotated[str | None, typer.Option(help="Quantize a float MODEL first.")] = None,
    calibration: Annotated[
        str | None, typer.Option(help="With --scheme: a file of other text, or 'self'.")
    ] = None,
    head: Annotated[
        str | None,
        typer.Option(help="With --scheme: the output layer's, or 'float'.", show_default="int8"),
    ] = None,
    backend: Annotated[
        list[str] | None,
        typer.Option(help="Use only this one. Repeat it for an order of preference."),
    ] = None,
    samples: Annotated[int, typer.Option(min=0, help="Windows to score; 0 for all.")] = 16,
    length: Annotated[
        int | None, typer.Option(min=2, help="Tokens in a window.", show_default="512")
    ] = None,
    layers: Annotated[int, typer.Option(min=0, help="How many of the worst layers to list.")] = 10,
    dtype: Annotated[str | None, typer.Option(help="float32, bfloat16, float16 or auto.")] = None,
    device: Annotated[str, typer.Option(help="Where both models run.")] = "cpu",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    revision: Revision = None,
    method: Annotated[str | None, typer.Option(help="With --scheme: a method's name.")] = None,
) -> None:
    """Measure how far a quantized model is from the float one, and a causal model's perplexity."""
    from .. import evaluation
    from ..checkpoints.load import load
    from ..model.request import parse_head
    from ..nn.linear import Linear

    if (calibration is not None or head is not None or method) and scheme is None:
        raise UsageError(
            "--calibration, --head and --method are for quantizing. Add --scheme int4."
        )
    if calibration is not None and Path(calibration).resolve() == data.resolve():
        raise UsageError("Scoring the calibration text would flatter it. Give --data other text.")
    kept = parse_head(head or "int8")
    place: dict[str, Any] = {"dtype": dtype, "device": device}
    source = reference or (model if scheme is not None else None)
    original = (
        None if source is None else load(source, revision=None if reference else revision, **place)
    )
    options: dict[str, Any] = {}
    if original is not None:
        if any(isinstance(module, Linear) for module in original.modules()):
            raise UsageError(f"'{source}' is quantized. Give the float model as --reference.")
        # Bad data should not wait for calibration to end.
        evaluation.read_samples(original, data, None, samples or None, length)
    if scheme is not None:
        given = calibration if calibration in (None, "self") else Path(str(calibration))
        options = {"scheme": scheme, "calibration": given, "head": kept, "method": method}
    subject = load(model, backend=backend or None, revision=revision, **place, **options)
    is_quantized = any(isinstance(module, Linear) for module in subject.modules())
    option = "--reference FLOAT_MODEL" if is_quantized else "--scheme int4"
    if original is None and not evaluation.is_causal(subject):
        raise UsageError(
            f"{type(subject).__name__} is not a causal language model, so it is scored by how far "
            f"its outputs are from the float model's. Add {option}."
        )
    result = asdict(
        evaluation.evaluate(subject, data, original, samples=samples or None, length=length)
    )
    result["layers"] = result["layers"][:layers]
    if as_json:
        # JSON has no NaN or inf, so they become strings.
        finite = json.loads(json.dumps(result), parse_constant=lambda word: str(float(word)))
        print(json.dumps(finite, indent=2))
    else:
        _show(result)
        if original is None:
            print(f"For KL, agreement and the layers that lose most, add {option}.")


def _show(result: dict[str, Any]) -> None:
    from rich.table import Column, Table

    console = plain_console()
    summary = Table("measure", Column("value", justify="right"))
    is_causal = result["output"] is None
    for label, key, style in (
        ("tokens scored", "tokens", ","),
        ("perplexity", "perplexity", ".2f"),
        ("float perplexity", "float_perplexity", ".2f"),
        ("output compared", "output", ""),
        ("its relative error", "output_error", ".2%"),
        ("cosine similarity to float", "cosine", ".5f"),
        ("KL from float, nats a token" if is_causal else "KL from float, nats", "kl", ".4f"),
        ("top-token agreement" if is_causal else "top-choice agreement", "agreement", ".1%"),
    ):
        if result[key] is not None:
            summary.add_row(label, escape(format(result[key], style)))
    console.print(summary)
    if result["layers"]:
        worst = Table(Column("layers that lose most", overflow="fold"), "scheme", "output error")
        for layer in result["layers"]:
            worst.add_row(escape(layer["name"]), layer["scheme"], f"{layer['error']:.1%}")
        console.print(worst)
