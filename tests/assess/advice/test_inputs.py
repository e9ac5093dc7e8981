import dataclasses
import json
import re

import pytest

from clinfer import ClinferError
from clinfer.assess.advice import Assumptions, Settings, advise_files, read_settings, write_template
from tests.assess.advice.evidence import profile_of, record_of, two_models
from tests.assess.profile.programs import clinfer
from tests.assess.report.browser import sideways_overflow


@pytest.fixture
def saved_profile(tmp_path):
    path = tmp_path / "profile.json"
    path.write_text(json.dumps(dataclasses.asdict(profile_of(numeric=0.9, io=0.1))), encoding="utf-16")
    return path


def test_every_commented_line_of_the_template_can_be_switched_on(tmp_path):
    path = tmp_path / "fleet.toml"
    write_template(path)
    with pytest.raises(ClinferError, match="sets nothing"):
        read_settings(path)
    path.write_text(re.sub(r"(?m)^# (?=\w+ = |\[\[)", "", path.read_text()), encoding="utf-8-sig")
    settings = read_settings(path)
    assert (settings.assumptions, settings.latency_goal_ms) == (Assumptions(), 100)
    assert [target.from_month for target in settings.targets] == [0, 6]


def test_the_first_releases_template_is_refused_until_it_is_edited(tmp_path):
    text = (
        "version = 1\nhorizon_months = 24\nhourly_rate = 100\nsecond_vendor_chance = 0.1\n"
        '[[targets]]\nname = "cloud"\nvendor = "nvidia"\n[assumptions]\n'
    )
    (path := tmp_path / "fleet.toml").write_text(text)
    with pytest.raises(ClinferError, match="only the template's example"):
        read_settings(path)
    path.write_text(text.replace("cloud", "ours"))
    assert [(target.name, target.vendor) for target in read_settings(path).targets] == [("ours", "nvidia")]


def test_the_template_never_overwrites(tmp_path):
    (tmp_path / "fleet.toml").write_text("mine")
    done = clinfer("advise", "--init", cwd=tmp_path)
    assert (done.returncode, (tmp_path / "fleet.toml").read_text()) == (1, "mine")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("horizon_month = 3", "unknown key 'horizon_month'. Did you mean 'horizon_months'?"),
        ("", "sets nothing"),
        ('version = "1"', "must be a whole number"),
        ("[assumptions]\ncython_hour = 3", "'assumptions.cython_hour'. Did you mean 'cython_hours'?"),
        ("[assumptions]\nhourly_rate = 3", "belongs at the top"),
        ("second_vendor_chance = 30", "must be from 0 to 1, not 30"),
        ("hourly_rate = '100'", "must be a number"),
        ("hourly_rate = nan", "must be a number"),
        ("hourly_rate = 1,5", "The line is: hourly_rate = 1,5"),
        ("[targets]\nname = 'a'", "[[targets]]"),
        ("[[targets]]\nname = 'a'", "'targets[1].vendor' is missing"),
        ("[[targets]]\nname = 'a'\nvendor = 'nvida'", "one of nvidia, amd"),
        ("[[targets]]\nname = 'a'\nvendor = 'amd'\n" * 2, "two targets are named 'a'"),
        ("version = 2", "reads version 1"),
    ],
)
def test_a_mistake_in_the_toml_file_is_named(tmp_path, text, message):
    (tmp_path / "fleet.toml").write_text(text)
    with pytest.raises(ClinferError, match=re.escape(message)):
        read_settings(tmp_path / "fleet.toml")


def test_one_edited_line_does_not_bring_the_templates_example_hardware(tmp_path):
    path = tmp_path / "fleet.toml"
    write_template(path)
    path.write_text(path.read_text().replace("# hourly_rate = 100", "hourly_rate = 80"))
    assert read_settings(path) == Settings(hourly_rate=80)


def test_a_profile_without_the_optional_fields_is_read(saved_profile):
    document = dataclasses.asdict(two_models())
    del document["cuda_libraries"]
    for model in document["models"]:
        del model["share"]
    saved_profile.write_text(json.dumps(document))
    assert advise_files([saved_profile]).latency_now_ms.value == pytest.approx(5000)


def test_a_damaged_profile_names_the_key(saved_profile):
    document = json.loads(saved_profile.read_bytes())
    document["shares"]["io"] = "much"
    saved_profile.write_text(json.dumps(document))
    with pytest.raises(ClinferError, match=r"shares\.io"):
        advise_files([saved_profile])


def test_files_in_any_order_give_one_decision_as_json_text_and_a_page(tmp_path, saved_profile):
    pytest.importorskip("matplotlib")
    name = "<script>alert(1)</script>"
    fleet = f"targets = [{{name='{name}', vendor='NVIDIA', device='L4'}}, {{name='lab', vendor='amd'}}]"
    (tmp_path / "fleet.toml").write_text(fleet)
    (tmp_path / "l4.json").write_text(json.dumps(record_of("NVIDIA L4", opencl=5, cuda=4)))
    (tmp_path / "train.py").write_text("init_process_group('nccl')")
    files = ["l4.json", ".", "fleet.toml", saved_profile]

    advice = json.loads(clinfer("advise", *files, "--json", cwd=tmp_path).stdout)
    assert advice["verdict"] == "opencl"
    assert len(advice["routes"]) == 9
    assert any("NCCL" in note for note in advice["notes"])

    printed = clinfer("advise", *files, "--html", "advice.html", cwd=tmp_path).stdout
    assert "'lab' is unmeasured" in printed
    page = (tmp_path / "advice.html").read_text()
    assert page.count("<svg") == 2
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    for shown in (printed, page):
        assert "over 24 months" in shown and "$2,000 (a)" in shown
    assert sideways_overflow(page, tmp_path) == []
