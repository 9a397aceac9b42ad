"""What a chat template is given, and what it is kept from."""

import pytest

from shardwright.errors import ModelError
from shardwright_gateway.chat.template import ChatTemplate
from shardwright_gateway.errors import ApiError


@pytest.mark.parametrize(
    "source",
    ["{{ messages.__class__.__mro__ }}", "{{ messages.append(1) }}", "{{ raise_exception('roles must alternate') }}"],
)
def test_a_template_stays_in_its_sandbox_and_may_refuse(source):
    with pytest.raises(ApiError, match="chat template refuses"):
        ChatTemplate(source, {}).render([])


def test_a_template_has_what_transformers_gives_it_and_messages_stay_text():
    source = "{{ bos_token }}{% generation %}{{ messages[0].content | tojson }}{% endgeneration %}"
    assert ChatTemplate(source, {"bos_token": "<s>"}).render([{"content": "<é> {{ 1 }}"}]) == '<s>"<é> {{ 1 }}"'
    with pytest.raises(ModelError, match="line 1"):
        ChatTemplate("{% if %}", {})
