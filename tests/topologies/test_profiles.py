import pytest

from topologies.cluster import Cluster
from topologies.errors import SuperchipError
from topologies.profiles import load_chip, profile_names
from topologies.units import format_bytes


def test_the_ten_profiles_give_a_source_for_every_figure():
    assert len(profile_names()) == 10
    for name in profile_names():
        chip = load_chip(name)
        figures = {"gpus"} | {
            f"{part}.{key}"
            for part, fields in chip.model_dump(exclude={"sources"}).items()
            if isinstance(fields, dict)
            for key, value in fields.items()
            if isinstance(value, int | float)
        }
        assert set(chip.sources) == figures
        assert all(" " in source or "/" in source for source in chip.sources.values())


def test_a_rack_is_one_domain_of_trays_and_two_gpus_share_a_grace():
    cluster = Cluster(load_chip("GB200-NVL72"), 144)
    assert cluster.route(0, 71) == "nvlink"
    assert cluster.route(71, 72) == "network"
    assert cluster.chip.gpus // cluster.chip.tray.gpus == 18
    assert cluster.link("host").gb_per_s == 225
    assert Cluster(load_chip("gh200"), 1).link("host").gb_per_s == 450


def test_hopper_computes_four_bit_weights_in_bf16():
    assert load_chip("gh200").gpu.flops("fp4") == 989e12


def test_a_file_extends_a_profile(tmp_path):
    (tmp_path / "base.json").write_text('{"extends": "gh200", "gpu": {"hbm_gb_per_s": 100}}')
    (tmp_path / "mine.toml").write_text('\ufeffextends = "base.json"\nnetwork.gb_per_s = 1\n')
    chip = load_chip(tmp_path / "mine.toml")
    assert (chip.name, chip.gpu.hbm_gb_per_s, chip.network.gb_per_s) == ("mine", 100, 1)
    assert chip.gpu.bf16_tflops == 989
    assert chip.sources["gpu.hbm_gb_per_s"] == "base.json"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('extends = "gh200"\ngpu.hbm_gbps = 1', "gpu.hbm_gbps: no such field"),
        ('extends = "gh200"\ngpu.hbm_mib = -1', "gpu.hbm_mib"),
        ('extends = "gh200"\ngpu.hbm_mib = nan', "finite"),
        ('extends = "gb200-nvl72"\ngpus = 70', "must divide"),
        ('extends = "chip.toml"', "extends itself"),
        ('extends = "gh20"', "Did you mean gh200"),
        ("gpus = ", "not valid TOML"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, text, message):
    (tmp_path / "chip.toml").write_text(text)
    with pytest.raises(SuperchipError, match=message):
        load_chip(tmp_path / "chip.toml")


def test_sizes_are_decimal_and_ties_round_up():
    sizes = map(format_bytes, (999, 1250, 999_999, 144 * 2**30))
    assert list(sizes) == ["999 B", "1.3 KB", "1000.0 KB", "154.6 GB"]


def test_a_chips_name_cannot_steer_the_terminal(superchip, tmp_path):
    file = tmp_path / "chip.toml"
    file.write_text('extends = "gh200"\nname = "\\u001b[2Jmine"\n')
    status, out, _ = superchip("chips", str(file))
    assert status == 0
    assert "\x1b" not in out
    assert r"\x1b[2Jmine" in out
