"""A tokenizer made ready for chat. It is saved so, and plain transformers then prompts the model in the same way."""

import re
from collections.abc import Mapping

from transformers import PreTrainedTokenizerBase

from ..errors import InputError
from ..textfiles import DataFile

_PLAIN = (
    "{% for message in messages %}{{ message['role'] | capitalize }}: {{ message['content'] }}"
    "{{ (eos_token if message['role'] == 'assistant' else '') + '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_END_OF_DEFAULTS = "{# End of chat_template_kwargs. #}"
_RESERVED = ("messages", "tools", "add_generation_prompt")


def ready_for_chat(tokenizer: PreTrainedTokenizerBase) -> None:
    if tokenizer.eos_token is None or not tokenizer.is_fast:
        raise InputError("A decoder-only model needs a fast tokenizer with an eos_token. Name one with tokenizer_name.")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    if not tokenizer.chat_template:
        adds_start = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
        tokenizer.chat_template = "{{ bos_token }}" + _PLAIN if adds_start else _PLAIN


def read_template(path: str) -> str:
    if "{{" in path or "{%" in path:
        raise InputError("chat_template names a file. Save the template in one, such as template.jinja.")
    # Jinja drops one line break at the end, so an editor's last one changes nothing.
    text = "".join(DataFile(path).lines())
    if "{{" not in text or "messages" not in text:
        raise InputError(f"chat_template: {path} is no Jinja template of messages.")
    if text.lstrip().startswith('{"') or re.match(r'\s*\{\s+"', text):
        raise InputError(f"chat_template: {path} is JSON. Save the template's own text in a file.")
    return text


def set_template_defaults(tokenizer: PreTrainedTokenizerBase, values: Mapping[str, object]) -> None:
    """Written into the template, since a tokenizer has no other place that ``apply_chat_template`` reads them from."""
    given = tokenizer.chat_template
    templates = given if isinstance(given, dict) else {"default": given}
    for name in values:
        if not name.isidentifier() or name in _RESERVED:
            raise InputError(f"chat_template_kwargs cannot set {name!r}.")
        if not any(re.search(rf"\b{name}\b", text.rpartition(_END_OF_DEFAULTS)[2]) for text in templates.values()):
            raise InputError(f"chat_template_kwargs: the model's chat template has no {name}. Drop it.")
    changed = {key: _with_defaults(text, values) for key, text in templates.items()}
    tokenizer.chat_template = changed if isinstance(given, dict) else changed["default"]


def _with_defaults(template: str, values: Mapping[str, object]) -> str:
    earlier, _, body = template.rpartition(_END_OF_DEFAULTS)
    lines = [line for line in earlier.splitlines() if line.split()[2] not in values]
    lines += [f"{{%- set {name} = {name} if {name} is defined else {value!r} -%}}" for name, value in values.items()]
    return "\n".join([*sorted(lines), _END_OF_DEFAULTS + body])
