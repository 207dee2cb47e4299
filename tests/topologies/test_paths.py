import pytest

LONG = "a" * 300
SIMULATE = "simulate Qwen/Qwen3-0.6B"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("models ~nobody9/model", "is not a file, a folder or"),
        ("graph expand ~nobody9/graph.json", "Cannot read ~nobody9"),
        ("graph digest ~nobody9/kernel.wgsl", "is not a file"),
        (f"{SIMULATE} --patch ~nobody9/patch.json", "Cannot read ~nobody9"),
        ("models LONG", "name too long"),
        ("chips LONG", "name too long"),
        ("graph digest LONG", "name too long"),
        (f"{SIMULATE} --save LONG", "name too long"),
        (f"{SIMULATE} --figures LONG", "name too long"),
        (f"{SIMULATE} --save loop", "Cannot write loop"),
        ("report loop --html page.html", "Cannot read loop"),
    ],
)
def test_a_path_that_cannot_be_looked_up_is_refused(
    superchip, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loop").symlink_to("loop")
    status, out, err = superchip(*arguments.replace("LONG", LONG).split())
    assert (status, out) == (2, "")
    assert message in err
