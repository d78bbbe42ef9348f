"""The card's example: how plain transformers gives the run's outputs."""

from ...models.kinds import Kind
from ...types import Options


def snippet(name: str, kind: Kind, settings: Options, has_language_codes: bool) -> str:
    variable = "processor" if kind is Kind.SPEECH else "tokenizer"
    loader = f"Auto{variable.capitalize()}"
    options = f", src_lang={settings['source_lang']!r}" if has_language_codes else ""
    lines = [
        *(["import soundfile", "import soxr"] if kind is Kind.SPEECH else []),
        f"from transformers import {kind.value}, {loader}",
        "",
        f"name = {name!r}  # this folder, or its name on the Hub",
        f"{variable} = {loader}.from_pretrained(name{options})",
        f"model = {kind.value}.from_pretrained(name)",
        "",
    ]
    return "\n".join([*lines, *{Kind.TEXT: _text, Kind.CHAT: _chat, Kind.SPEECH: _speech}[kind](settings)])


def _text(settings: Options) -> list[str]:
    prefix = settings["source_prefix"]
    limit = settings["max_source_length"]
    return [
        'texts = ["Your text goes here."]',
        *([f"texts = [{prefix!r} + text for text in texts]"] if prefix else []),
        f'inputs = tokenizer(texts, padding=True, truncation=True, max_length={limit}, return_tensors="pt")',
        "print(tokenizer.batch_decode(model.generate(**inputs), skip_special_tokens=True))",
    ]


def _chat(settings: Options) -> list[str]:
    prefix = f"{settings['source_prefix']!r} + " if settings["source_prefix"] else ""
    return [
        f'messages = [{{"role": "user", "content": {prefix}"Your text goes here."}}]',
        'inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")',
        'answer = model.generate(**inputs)[0, inputs["input_ids"].shape[1] :]',
        "print(tokenizer.decode(answer, skip_special_tokens=True).strip())",
    ]


def _speech(settings: Options) -> list[str]:
    return [
        'samples, rate = soundfile.read("clip.wav", dtype="float32", always_2d=True)',
        "wanted = processor.feature_extractor.sampling_rate",
        'inputs = processor(soxr.resample(samples.mean(1), rate, wanted), sampling_rate=wanted, return_tensors="pt")',
        "print(processor.batch_decode(model.generate(**inputs), skip_special_tokens=True)[0].strip())",
    ]
