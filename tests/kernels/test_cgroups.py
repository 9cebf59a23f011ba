"""The default thread count under a CPU quota, on imitations of /proc and /sys."""

import os
import pathlib
import subprocess
import sys

import pytest

SOURCE = pathlib.Path(__file__).parents[2] / "kernels" / "cpu"
DRIVER = """
#include "cores.cc"
int main(int, char** argv) {
  std::vector<int> cpus;
  while (cpus.size() < 64) cpus.push_back(cpus.size());
  return bitfold::ThreadsOnLinux(cpus, argv[1]);
}
"""
V1, V2 = "/sys/fs/cgroup/cpu,cpuacct", "/sys/fs/cgroup"
# The process's cgroups; each mount's root and place; each folder's quota in cores; the threads.
MACHINES = {
    "v1, nested": ("4:cpu,cpuacct:/a/b", [("/", V1)], {V1: None, f"{V1}/a/b": 2}, 2),
    "v1, on a parent": ("4:cpuacct,cpu:/a/b", [("/", V1)], {f"{V1}/a": 3, f"{V1}/a/b": None}, 3),
    "v1, no quota": ("4:cpu,cpuacct:/a", [("/", V1)], {V1: None, f"{V1}/a": None}, 32),
    "v1, other controllers' groups": (
        "5:cpuset:/b\n4:cpu:/a\n3:cpuacct:/b\n0::/b",
        [("/", V1)],
        {f"{V1}/a": 5, f"{V1}/b": 1},
        5,
    ),
    "v1, a container": ("4:cpu,cpuacct:/docker/c", [("/docker/c", V1)], {V1: 4}, 4),
    "v1, nested in a container": (
        "4:cpu,cpuacct:/m\\x2dc:1/job",
        [("/m\\134x2dc:1", V1)],
        {V1: 8, f"{V1}/job": 2},
        2,
    ),
    "v1, another group's mount": ("4:cpu:/ab", [("/a", V1)], {V1: 1}, 32),
    "v1, mounted elsewhere": ("4:cpu:/a", [("/", "/my\\040cpu")], {"/my cpu/a": 6}, 6),
    "v1, no mountinfo": ("4:cpu,cpuacct:/a/b", None, {f"{V1}/a": 2}, 2),
    "v2, on a parent": ("0::/a/b/c", [("/", V2)], {f"{V2}/a": 2, f"{V2}/a/b": 7}, 2),
    "v2, no quota": ("0::/a", [("/", V2)], {f"{V2}/a": None}, 32),
    "v2, a namespace": ("0::/", [("/", V2)], {V2: 0.2}, 1),
    "v2, nested in a container": ("0::/pod/c/job", [("/pod/c", V2)], {V2: 9, f"{V2}/job": 3}, 3),
}

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cgroups are Linux's")


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    program = tmp_path_factory.mktemp("cores") / "driver"
    command = os.environ.get("CXX", "c++"), "-std=c++17", f"-I{SOURCE}", "-xc++", "-", "-o", program
    subprocess.run(command, input=DRIVER, text=True, check=True)
    return program


@pytest.mark.parametrize("machine", MACHINES)
def test_the_smallest_quota_above_the_process_sets_the_threads(driver, tmp_path, machine):
    groups, mounts, quotas, expected = MACHINES[machine]
    is_v1, files = machine.startswith("v1"), {"/proc/self/cgroup": groups}
    if mounts:
        kind = "cgroup cgroup rw,cpu,cpuacct" if is_v1 else "cgroup2 cgroup2 rw"
        lines = [f"30 1 0:26 {top} {point} rw shared:9 master:2 - {kind}" for top, point in mounts]
        files["/proc/self/mountinfo"] = "\n".join(["1 0 8:1 / / rw - ext4 /dev/sda1 rw", *lines])
    for folder, cores in quotas.items():
        quota = cores and round(cores * 50_000)
        if is_v1:
            files[f"{folder}/cpu.cfs_quota_us"] = quota or -1
            files[f"{folder}/cpu.cfs_period_us"] = 50_000
        else:
            files[f"{folder}/cpu.max"] = f"{quota or 'max'} 50000"
    for name, text in files.items():
        (path := tmp_path / name[1:]).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    assert subprocess.run([driver, tmp_path]).returncode == expected
