import pytest

from clinfer.errors import ClinferError
from clinfer.models.chat_template import ChatTemplate

MISBEHAVING = """{% set how = messages[0].content %}
{% if how == 'python' %}{{ messages.__class__.__mro__ }}
{% elif how == 'change' %}{{ messages.append(1) }}
{% elif how == 'file' %}{% include 'tokenizer.json' %}
{% elif how == 'refuse' %}{{ raise_exception('Roles must alternate') }}
{% elif how == 'memory' %}{{ how.center(2 ** 31) | length }}
{% elif how == 'time' %}{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}
{% else %}{{ how }}{% endif %}"""


@pytest.fixture(scope="module")
def template():
    return ChatTemplate(MISBEHAVING, {})


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("python", "unsafe"),
        ("change", "unsafe"),
        ("file", "no loader"),
        ("refuse", "Roles must alternate"),
        ("memory", "MemoryError"),
        ("time", "gave no answer"),
    ],
)
def test_a_template_that_misbehaves_fails_alone(template, monkeypatch, how, cause):
    with monkeypatch.context() as patch, pytest.raises(ClinferError, match=cause):
        if how == "time":
            patch.setattr("clinfer.models.chat_template._SECONDS", 0.1)
        template.render([{"role": "user", "content": how}])
    assert template.render([{"role": "user", "content": "well"}]) == "well"
