"""What the tests of TowlineECConnector share."""

from harness import wait_for

MIB = 1 << 20
TOKEN_BYTES = 3584 * 2
TWO_RANKS = {"tensor_parallel_size": 2}


def started(*instances):
    for one in instances:
        one.ready()
    return instances


def assert_delivered(sent, received, ranks=1):
    assert (received.finish, received.encoded) == ("length", [])
    assert sent.seen
    assert received.by_rank[:ranks] == [sent.seen] * ranks


def bytes_received(consumer):
    return [stats and sum(stats["bytes_received"].values()) for stats in consumer.node_stats()]


def wait_for_node(instance, **expected):
    wait_for(lambda: all(expected.items() <= stats.items() for stats in instance.node_stats()), expected)
