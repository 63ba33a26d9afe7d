import pytest

from crosstune import ExportedModel
from crosstune.testing import tiny_tokenizer
from crosstune_gguf.template import Frame, find_frame

TURN = "<{{ m.role }}>{{ m.content }}</>"


def frame_of(before="", turn=TURN, **variables):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (
        f"{before}{{% for m in messages %}}{turn}{{% endfor %}}"
        "{% if add_generation_prompt %}<assistant>{{ thought }}{% endif %}"
    )
    return find_frame(ExportedModel(None, "", "", tokenizer, variables).prompt)


def test_a_default_system_prompt_and_the_run_s_variables_are_kept():
    frame = frame_of("{% if messages[0].role != 'system' %}<system>Be kind.</>{% endif %}", thought="<hm/>")
    assert frame == Frame(
        "<system>Be kind.</><user>",
        ("<system>", "</><user>"),
        "</><assistant>",
        "</><user>",
        "</><assistant><hm/>",
    )


def test_a_template_may_refuse_a_system_prompt():
    frame = frame_of("{% if messages[0].role == 'system' %}{{ raise_exception('No.') }}{% endif %}")
    assert frame.around_system is None and ".System" not in frame.in_go()


@pytest.mark.parametrize(
    "turn",
    [
        "Round {{ loop.index }}" + TURN,
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}"
        "{% if m.role != 'system' %}" + TURN + "{% endif %}",
    ],
)
def test_text_that_depends_on_a_turn_s_place_has_no_frame(turn):
    assert frame_of(turn=turn) is None


def test_the_template_in_go():
    assert Frame('{{"""\xa0', ("S", "\nU"), "a", "b", "e").in_go() == (
        "{{ if .System }}S{{ .System }}\nU"
        r'{{ else }}{{ "{{\U00000022\U00000022\U00000022\U000000a0" }}{{ end }}'
        "{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
        '{{ if eq .Role "user" }}{{ .Content }}{{ if $last }}e{{ end }}'
        '{{ else if eq .Role "assistant" }}{{ if $last }}e{{ .Content }}{{ else }}a{{ .Content }}b{{ end }}'
        "{{ end }}{{ end }}"
    )
