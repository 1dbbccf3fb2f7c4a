import shutil

import psutil
import pytest

from queuety_async.memory.readings import SystemMemory, process_memory

MB = 2**20
V1_UNLIMITED = 9223372036854771712


class Machine:
    """/proc and /sys/fs/cgroup as the kernel lays them out. Sizes are given in megabytes."""

    def __init__(self, root):
        self.root = root
        self.mounts = ["22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw"]
        self.host_has(8000)

    def write(self, directory, files):
        (self.root / directory).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (self.root / directory / name).write_text(f"{text}\n")

    def host_has(self, available):
        meminfo = f"MemTotal:  16384000 kB\nMemFree:  1024 kB\nMemAvailable:   {available * 1024} kB"
        self.write("proc", {"meminfo": f"{meminfo}\nSReclaimable:  512000 kB"})

    def mount(self, point, *, v1=None, subtree="/"):
        source = f"cgroup cgroup rw,{v1}" if v1 else "cgroup2 cgroup2 rw,nsdelegate"
        self.mounts.append(f"30 22 0:26 {subtree} /{point} rw,nosuid shared:4 master:9 - {source}")
        self.write("proc/self", {"mountinfo": "\n".join(self.mounts)})

    def member_of(self, *lines):
        self.write("proc/self", {"cgroup": "\n".join(lines)})

    def v2(self, path, *, limit=None, high=None, anon=0, active=0, inactive=0, shmem=0, slab=0):
        file = active + inactive + shmem
        stat = {"anon": anon, "file": file, "shmem": shmem, "inactive_file": inactive, "active_file": active}
        stat["slab_reclaimable"] = slab
        files = {
            "memory.max": "max" if limit is None else limit * MB,
            "memory.high": "max" if high is None else high * MB,
            "memory.current": (anon + file + slab) * MB,
            "memory.stat": "\n".join(f"{name} {size * MB}" for name, size in stat.items()),
        }
        self.write(f"sys/fs/cgroup/{path}", files)

    def v1(self, path, *, limit=None, inherited=None, anon=0, active=0, inactive=0, shmem=0, slab=0):
        own, above = (V1_UNLIMITED if each is None else each * MB for each in (limit, inherited))
        cache = active + inactive + shmem
        stat = (
            f"cache 0\ninactive_file 0\nactive_file 0\nhierarchical_memory_limit {min(own, above)}\n"
            f"total_cache {cache * MB}\ntotal_inactive_file {inactive * MB}\ntotal_active_file {active * MB}"
        )
        usage = (anon + cache + slab) * MB
        files = {"memory.limit_in_bytes": own, "memory.usage_in_bytes": usage, "memory.stat": stat}
        self.write(f"sys/fs/cgroup/memory/{path}", files | {"memory.kmem.usage_in_bytes": slab * MB})

    def available(self):
        return SystemMemory(self.root).available() / MB


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.fixture
def v2(machine):
    machine.mount("sys/fs/cgroup")
    machine.member_of("0::/apps/worker")
    return machine


@pytest.fixture
def v1(machine):
    """A hybrid host: the v2 tree is mounted, but the memory controller is v1's."""
    machine.mount("sys/fs/cgroup/unified")
    machine.mount("sys/fs/cgroup/cpu,cpuacct", v1="cpu,cpuacct")
    machine.mount("sys/fs/cgroup/memory", v1="memory")
    machine.member_of("5:cpu,cpuacct:/other", "4:memory:/apps/worker", "1:name=systemd:/other", "0::/other")
    machine.v1("", anon=6000)
    machine.write("sys/fs/cgroup/memory", {"release_agent": ""})
    machine.write("sys/fs/cgroup/unified/other", {"cgroup.controllers": ""})
    return machine


@pytest.fixture(params=["v1", "v2"])
def cgroup(request):
    """Writes one cgroup, in each version in turn."""
    return getattr(request.getfixturevalue(request.param), request.param)


def test_reclaimable_slab_counts_as_free(machine, cgroup):
    cgroup("apps/worker", limit=512, anon=60, slab=430)
    assert machine.available() == 452


def test_page_cache_counts_as_free_but_shared_memory_does_not(machine, cgroup):
    cgroup("apps/worker", limit=1000, anon=300, active=200, inactive=400, shmem=50)
    assert machine.available() == 650


def test_unlimited_cgroups_leave_the_hosts_memory(machine, cgroup):
    cgroup("apps", anon=500)
    cgroup("apps/worker", anon=300)
    assert machine.available() == 8000


def test_a_generous_limit_never_promises_more_than_the_host_has(machine, cgroup):
    cgroup("apps/worker", limit=64_000, anon=300)
    assert machine.available() == 8000


def test_a_larger_limit_that_neighbours_have_filled_is_the_tighter_one(machine, cgroup):
    cgroup("apps", limit=4000, anon=3900)
    cgroup("apps/worker", limit=1000, anon=300)
    assert machine.available() == 100


def test_usage_past_the_limit_leaves_nothing(machine, cgroup):
    cgroup("apps/worker", limit=1000, anon=1001)
    assert machine.available() == 0


def test_readings_follow_a_cgroup_that_is_limited_and_then_removed(machine, cgroup):
    cgroup("apps/worker", anon=300)
    memory = SystemMemory(machine.root)
    assert memory.available() == 8000 * MB
    cgroup("apps/worker", limit=1000, anon=400)
    assert memory.available() == 600 * MB
    shutil.rmtree(machine.root / "sys")
    assert memory.available() == 8000 * MB


def test_v1_takes_an_ancestors_limit_with_that_ancestors_usage(v1):
    v1.v1("apps", limit=1000, anon=700)
    v1.v1("apps/worker", inherited=1000, anon=300)
    assert v1.available() == 300


def test_v2_takes_an_ancestors_limit_where_the_controller_stops_above_the_process(v2):
    v2.v2("apps", limit=1000, anon=700)
    v2.write("sys/fs/cgroup/apps/worker", {"cgroup.controllers": "pids"})
    assert v2.available() == 300


def test_v2_stays_under_the_throttling_limit(v2):
    v2.v2("apps/worker", limit=1000, high=800, anon=300)
    assert v2.available() == 500


def test_a_v2_container_finds_its_limit_at_the_root_of_its_namespace(v2):
    v2.member_of("0::/")
    v2.v2("", limit=512, anon=112)
    assert v2.available() == 400


def test_a_process_outside_its_namespace_takes_no_limit_from_it(v2):
    v2.member_of("0::/../elsewhere")
    v2.v2("", limit=512)
    assert v2.available() == 8000


def test_a_v1_container_finds_its_subtree_and_the_limit_hidden_above_it(machine):
    machine.mount("sys/fs/cgroup/memory", v1="memory")  # the host's, covered by the next
    machine.mount("sys/fs/cgroup/memory", v1="memory", subtree="/pods/a:1")
    machine.member_of("4:memory:/pods/a:1")
    machine.v1("", inherited=512, anon=112)
    assert machine.available() == 400


def test_v1_without_statistics_still_gives_its_limit(v1):
    v1.v1("apps/worker", limit=1000, anon=300)
    (v1.root / "sys/fs/cgroup/memory/apps/worker/memory.stat").unlink()
    assert v1.available() == 700


def test_a_mount_is_found_wherever_it_is(machine):
    machine.mount(r"sys/fs/cgroup/my\040tree", subtree=r"/my\134x2dapp.slice")
    machine.member_of(r"0::/my\x2dapp.slice/worker")
    machine.v2("my tree/worker", limit=1000, anon=300)
    assert machine.available() == 700


def test_without_cgroups_the_host_decides_and_with_neither_nothing_is_known(machine):
    assert machine.available() == 8000
    machine.host_has(0)
    assert machine.available() == 0
    (machine.root / "proc/meminfo").unlink()
    assert SystemMemory(machine.root).available() is None


def test_this_machine_has_some_of_its_memory_left():
    assert 0 < SystemMemory().available() < psutil.virtual_memory().total


def test_process_memory_follows_a_real_allocation():
    before = process_memory()
    held = b"x" * (100 * MB)
    assert process_memory() - before == pytest.approx(len(held), rel=0.2)
