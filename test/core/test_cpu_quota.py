"""The cgroup quota that caps the thread count, read from mock files."""

import pytest

from mlir_weights import _native

V2 = "30 20 0:26 {root} {mount} rw,nosuid shared:4 - cgroup2 cgroup2 rw"
V1 = "31 20 0:27 {root} {mount} rw - cgroup cgroup rw,cpu,cpuacct"
CPUSET = "32 20 0:28 {root} {mount} rw - cgroup cgroup rw,cpuset"
V1_GROUPS = "5:cpuset:/other\n4:cpu,cpuacct:/a/b\n0::/other"


def create_v1_quota(directory, quota):
    return {f"{directory}/cpu.cfs_quota_us": quota, f"{directory}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("mount", "root", "groups", "files", "expected"),
    [
        (V2, "/", "0::/", {"cpu.max": "250000 100000"}, 3),
        (V2, "/", "0::/", {"cpu.max": "max 100000"}, 0),
        (V2, "/", "0::/a/b", {"a/b/cpu.max": "50000 100000"}, 1),
        (V2, "/", "0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "800000 100000"}, 2),
        (V2, "/", "0::/a/b", {"a/cpu.max": "400000 100000", "a/b/cpu.max": "max 100000"}, 4),
        (V2, "/", "0::/a/b", {"a/c/cpu.max": "100000 100000"}, 0),
        (V2, "/", "0::/", {"cpu.max": "100000 0"}, 0),
        (V1, "/", V1_GROUPS, create_v1_quota("a/b", 300_000), 3),
        (V1, "/", V1_GROUPS, create_v1_quota("a", 200_000) | create_v1_quota("a/b", -1), 2),
        (V1, "/", V1_GROUPS, create_v1_quota("other", 200_000), 0),
        (V1, "/a/b", V1_GROUPS, create_v1_quota(".", 500_000), 5),
        (V1, "/a/bc", V1_GROUPS, create_v1_quota(".", 500_000), 0),
        (CPUSET, "/", V1_GROUPS, create_v1_quota("a/b", 300_000), 0),
    ],
)
def test_smallest_quota_of_the_ancestors(tmp_path, mount, root, groups, files, expected):
    mounts = ["20 1 8:1 / / rw - ext4 /dev/sda rw", mount.format(root=root, mount=tmp_path / "fs")]
    (tmp_path / "mountinfo").write_text("\n".join(mounts) + "\n")
    (tmp_path / "cgroup").write_text(groups + "\n")
    for name, contents in files.items():
        path = tmp_path / "fs" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{contents}\n")
    assert _native.read_cpu_quota(str(tmp_path)) == expected


def test_missing_process_directory_has_no_quota(tmp_path):
    assert _native.read_cpu_quota(str(tmp_path / "absent")) == 0
