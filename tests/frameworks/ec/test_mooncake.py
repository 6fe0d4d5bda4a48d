"""vLLM's unchanged ECMooncakeConnector, on Towline's engine."""

from ec import INSTANCE
from ec.proxy import relay
from harness import HOST, fresh_port

REQUESTS = [{"cat": 256}, {"dog": 1024, "dot": 1}, {"bird": 729}]


def test_encodings_arrive_exactly_and_the_consumer_encodes_nothing(start, route):
    port = fresh_port()
    transfer = {
        "ec_connector": "ECMooncakeConnector",
        "ec_ip": HOST,
        "ec_port": port,
        "ec_buffer_device": "cpu",
        "ec_buffer_size": 64 << 20,
        "ec_connector_extra_config": {"mooncake_protocol": "tcp"},
    }
    encoder, consumer = (
        start(INSTANCE, {**transfer, "ec_role": role}, environment=route.mooncake_environment)
        for role in ("ec_producer", "ec_consumer")
    )
    consumer.ready()

    moved = 0
    for images in REQUESTS:
        sent, received = relay(encoder, consumer, images, push_to=f"tcp://{HOST}:{port}")
        assert sent.encoded == list(sent.seen) == list(images)
        assert (received.finish, received.encoded, received.seen) == ("length", [], sent.seen)
        moved += sum(digest.size for digest in sent.seen.values())
    assert route.carried(moved)
    assert (encoder.shut_down(), consumer.shut_down()) == (0, 0)


def test_the_engine_starts_lazily_and_once_from_eight_threads(start):
    engine = start("ec.lazy_engine:LazyEngine")
    assert engine.nodes() == []
    sessions = engine.sessions(8)
    (address,) = engine.nodes()
    assert sessions == [address] * 8
