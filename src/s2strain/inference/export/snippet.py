"""The card's example: how plain transformers gives the run's outputs."""

from transformers import PreTrainedTokenizerBase

from ...config.data import MIDDLE
from ...models.answer_layout import AnswerLayout
from ...models.chat_renderer import ChatRenderer
from ...models.kinds import Kind
from ...reasoning import CLOSE
from ...types import Options


def reasoning_markers(tokenizer: PreTrainedTokenizerBase) -> str | None:
    """What stands between a chat model's reasoning and its answer, if its template knows of any."""
    if not tokenizer.chat_template:
        return None
    layout = AnswerLayout.of(ChatRenderer(tokenizer))
    if not layout.has_slot and CLOSE not in str(tokenizer.chat_template):
        return None
    return layout.leads[1].strip() or layout.closing.strip()


def snippet(name: str, kind: Kind, auto: str, settings: Options, source_code: str | None, reasoning: str | None) -> str:
    """
    Args:
        auto: The class that loads the model.
        source_code: A multilingual tokenizer's.
        reasoning: What ``reasoning_markers`` gives.
    """
    variable = "processor" if kind is Kind.SPEECH else "tokenizer"
    loader = f"Auto{variable.capitalize()}"
    options = f", src_lang={source_code!r}" if source_code else ""
    lines = [
        *(["import av", "import numpy as np", "import soxr"] if kind is Kind.SPEECH else []),
        f"from transformers import {auto}, {loader}",
        "",
        f"name = {name!r}  # this folder, or its name on the Hub",
        f"{variable} = {loader}.from_pretrained(name{options})",
        f"model = {auto}.from_pretrained(name)",
        "",
    ]
    if kind is Kind.CHAT:
        return "\n".join([*lines, *_chat(settings, reasoning)])
    return "\n".join([*lines, *(_text(settings) if kind is Kind.TEXT else _speech())])


def _text(settings: Options) -> list[str]:
    prefix = settings["source_prefix"]
    limit = settings["max_source_length"]
    encoding = [f'inputs = tokenizer(texts, padding=True, truncation=True, max_length={limit}, return_tensors="pt")']
    if settings["truncation"] == MIDDLE:
        first = limit - limit // 2
        encoding = [
            "# A long text loses its middle, as in training.",
            f"rows = [ids[:{first}] + ids[{first}:][-{limit // 2}:] for ids in tokenizer(texts).input_ids]",
            'inputs = tokenizer.pad({"input_ids": rows}, return_tensors="pt")',
        ]
    return [
        'texts = ["Your text goes here."]',
        *([f"texts = [{prefix!r} + text for text in texts]"] if prefix else []),
        *encoding,
        "print(tokenizer.batch_decode(model.generate(**inputs), skip_special_tokens=True))",
    ]


def _chat(settings: Options, reasoning: str | None) -> list[str]:
    skip = f"answer = tokenizer.encode(tokenizer.decode(answer).split({reasoning!r})[-1], add_special_tokens=False)"
    prefix = f"{settings['source_prefix']!r} + " if settings["source_prefix"] else ""
    return [
        f'messages = [{{"role": "user", "content": {prefix}"Your text goes here."}}]',
        'inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")',
        'answer = model.generate(**inputs)[0, inputs["input_ids"].shape[1] :]',
        *(["# Without any reasoning.", skip] if reasoning else []),
        "print(tokenizer.decode(answer, skip_special_tokens=True).strip())",
    ]


def _speech() -> list[str]:
    return [
        'with av.open("clip.wav") as file:',
        '    as_floats = av.AudioResampler("fltp")',
        "    frames = [part for frame in file.decode(audio=0) for part in as_floats.resample(frame)]",
        "samples = np.concatenate([frame.to_ndarray().mean(0) for frame in frames])",
        "rate = processor.feature_extractor.sampling_rate",
        "samples = soxr.resample(samples, frames[0].sample_rate, rate)",
        'inputs = processor(samples, sampling_rate=rate, truncation=False, return_tensors="pt")',
        "# A long recording is heard a part at a time, which needs timestamps.",
        'options = {"return_timestamps": True} if len(samples) > processor.feature_extractor.n_samples else {}',
        "print(processor.batch_decode(model.generate(**inputs, **options), skip_special_tokens=True)[0].strip())",
    ]
