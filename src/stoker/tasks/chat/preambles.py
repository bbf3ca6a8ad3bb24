"""Jinja that goes before a chat template, and rewrites the messages that the template could not take."""

TOOLS = r"""{%- set folded = namespace(messages=[], text='') -%}
{%- for message in messages -%}
  {%- set folded.text = message['content'] or '' -%}
  {%- if message['role'] == 'tool' -%}
    {%- set folded.text = '<tool_response>\n' + folded.text + '\n</tool_response>' -%}
    {%- if not loop.first and loop.previtem['role'] == 'tool' -%}
      {%- set folded.text = folded.messages[-1]['content'] + '\n' + folded.text -%}
      {%- set folded.messages = folded.messages[:-1] -%}
    {%- endif -%}
    {%- set folded.messages = folded.messages + [{'role': 'user', 'content': folded.text}] -%}
  {%- elif message['tool_calls'] -%}
    {%- for call in message['tool_calls'] -%}
      {%- set named = {'name': call['function']['name'], 'arguments': call['function']['arguments']} -%}
      {%- set folded.text = folded.text + ('\n' if folded.text else '') -%}
      {%- set folded.text = folded.text + '<tool_call>\n' + (named | tojson) + '\n</tool_call>' -%}
    {%- endfor -%}
    {%- set folded.messages = folded.messages + [{'role': 'assistant', 'content': folded.text}] -%}
  {%- else -%}
    {%- set folded.messages = folded.messages + [message] -%}
  {%- endif -%}
{%- endfor -%}
{%- if tools -%}
  {%- set folded.text = 'You may call these functions. To do so, write a JSON object with its name and '
    + 'arguments between <tool_call> and </tool_call>.' -%}
  {%- for tool in tools -%}
    {%- set folded.text = folded.text + '\n' + (tool['function'] | tojson) -%}
  {%- endfor -%}
  {%- if folded.messages[0]['role'] == 'system' -%}
    {%- set folded.text = folded.messages[0]['content'] + '\n\n' + folded.text -%}
    {%- set folded.messages = folded.messages[1:] -%}
  {%- endif -%}
  {%- set folded.messages = [{'role': 'system', 'content': folded.text}] + folded.messages -%}
{%- endif -%}
{%- set messages = folded.messages -%}
{%- set tools = none %}"""

SYSTEM = r"""{%- set joined = namespace(messages=[], text='') -%}
{%- for message in messages -%}
  {%- if message['role'] == 'system' -%}
    {%- set joined.text = joined.text + message['content'] + '\n\n' -%}
  {%- elif message['role'] == 'user' and joined.text -%}
    {%- set joined.text = joined.text + message['content'] -%}
    {%- set joined.messages = joined.messages + [{'role': 'user', 'content': joined.text}] -%}
    {%- set joined.text = '' -%}
  {%- else -%}
    {%- set joined.messages = joined.messages + [message] -%}
  {%- endif -%}
{%- endfor -%}
{%- set messages = joined.messages %}"""

# Some vision-language models take text only as a list of typed parts.
PARTS = r"""{%- set parted = namespace(messages=[]) -%}
{%- for message in messages -%}
  {%- set text = message['content'] -%}
  {%- set parts = [{'type': 'text', 'text': text}] if text is string else text -%}
  {%- set parted.messages = parted.messages + [dict(message, content=parts)] -%}
{%- endfor -%}
{%- set messages = parted.messages %}"""
