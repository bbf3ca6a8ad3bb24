"""Writes the Modelfile that serves a GGUF file in Ollama as it was trained."""

import json

from stoker.tasks.chat.template import Template


def modelfile(gguf_name: str, template: Template, max_length: int) -> str:
    frame = template.frame()
    # Ollama adds the first token itself.
    start = template.tokenizer.bos_token if template.opens_with_bos() else ""
    opening, system = (_literal(text.removeprefix(start)) for text in (frame.opening, frame.before_system))
    go_template = (
        f"{{{{ if .System }}}}{system}{{{{ .System }}}}{_literal(frame.after_system)}"
        f"{{{{ else }}}}{opening}{{{{ end }}}}"
        "{{ range $number, $message := .Messages }}"
        '{{ if eq .Role "user" }}{{ .Content }}'
        f"{{{{ if eq (len (slice $.Messages $number)) 1 }}}}{_literal(frame.after_last_question)}"
        f"{{{{ else }}}}{_literal(frame.after_question)}{{{{ end }}}}"
        f'{{{{ else if eq .Role "assistant" }}}}{{{{ .Content }}}}{_literal(frame.after_answer)}'
        "{{ end }}{{ end }}"
    )
    lines = [
        f"FROM ./{gguf_name}",
        f'TEMPLATE """{go_template}"""',
        *(f'PARAMETER stop "{stop}"' for stop in template.stops if stop.isprintable() and '"' not in stop),
        f"PARAMETER num_ctx {max(max_length, 2048)}",
    ]
    return "\n".join(lines) + "\n"


def _literal(text: str) -> str:
    """As a Go string, so that no brace or quote in it means anything."""
    quoted = json.dumps(text, ensure_ascii=False)[1:-1].replace('\\"', "\\u0022")
    return f'{{{{ "{quoted}" }}}}' if text else ""
