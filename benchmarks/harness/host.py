"""A node on a host of its own, which is a network namespace that has no name and ends with its process."""

from benchmarks.harness.namespace import configure, enter_own
from benchmarks.harness.routes import Options
from benchmarks.harness.walker import Walker
from benchmarks.harness.worker import Worker


def address_of(number: int) -> str:
    return f"10.0.0.{number}"


class Host(Walker):
    """Its one link is called `wire`. The node has to wait for an address, and so starts only in `open`."""

    def __init__(self, neighbour: int = 0) -> None:
        """With the id of a `neighbour`, this process shares the host of that one."""
        enter_own(neighbour)

    def lay_link(self, other_process: int) -> None:
        configure(f"ip link add name wire type veth peer name wire netns {other_process}")

    def bring_up(self, number: int, limit: str = "") -> None:
        """`limit` is a queueing discipline, in the words of `tc`."""
        configure(f"ip address add {address_of(number)}/24 dev wire")
        configure("ip link set dev wire up")
        if limit:
            configure(f"tc qdisc add dev wire {limit}")

    def open(self, number: int, options: Options, size: int, is_source: bool) -> str:
        super().__init__({**options, "listen": (address_of(number), 0)}, size, is_source)
        return self.node.address


def join(source: Worker, reader: Worker, options: Options, size: int, limit: str = "") -> str:
    """Links two hosts as the numbers 1 and 2, opens their nodes, and returns the address of the source's."""
    reader.ready()
    source.lay_link(reader.pid)
    for number, host in enumerate((source, reader), 1):
        host.bring_up(number, limit)
        host.tell("open", number, options, size, host is source)
    reader.answer()
    return str(source.answer())
