"""A proxy that asks the prefiller and the decoder at once, so that layers travel while prefill still runs.

Both must run TowlineKVConnector. It needs only aiohttp, which vLLM brings.
"""

import argparse
import asyncio
import urllib.parse
import uuid
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
from aiohttp import web

ROUTES = "/v1/completions", "/v1/chat/completions"
PASSED_ON = "Authorization", "traceparent", "tracestate"
# The prefiller gives one token, which nobody uses.
NOT_FOR_PREFILL = "stream", "stream_options", "min_tokens", "max_completion_tokens", "n"


class Proxy:
    def __init__(self, prefill: str, decode: str, kv_port: int) -> None:
        self.prefill, self.decode = prefill.rstrip("/"), decode.rstrip("/")
        self.kv_address = {"remote_host": urllib.parse.urlsplit(prefill).hostname, "remote_port": kv_port}

    async def connected(self, _: web.Application) -> AsyncIterator[None]:
        unlimited = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(connector=unlimited, timeout=aiohttp.ClientTimeout()) as self.client:
            yield

    async def serve(self, request: web.Request) -> web.StreamResponse:
        try:
            body = dict(await request.json())
        except (ValueError, TypeError):
            raise web.HTTPBadRequest(text="The body must be a JSON object.") from None
        both = {"transfer_id": uuid.uuid4().hex}
        for_prefill = {name: value for name, value in body.items() if name not in NOT_FOR_PREFILL}
        for_prefill |= {"max_tokens": 1, "kv_transfer_params": {**both, "do_remote_decode": True}}
        for_decode = {**body, "kv_transfer_params": {**both, **self.kv_address, "do_remote_prefill": True}}
        decoding = asyncio.ensure_future(self.post(self.decode, request, for_decode))
        try:
            async with await self.post(self.prefill, request, for_prefill) as prefilled:
                if not prefilled.ok:
                    return await relay(prefilled, request)
                await prefilled.read()
            return await relay(await decoding, request)
        except aiohttp.ClientError as error:
            raise web.HTTPBadGateway(text=str(error)) from None
        finally:
            # A closed connection aborts the decoder's request, which would otherwise wait for its cache.
            if not decoding.cancel() and not decoding.cancelled() and not decoding.exception():
                decoding.result().close()

    async def post(self, server: str, request: web.Request, body: dict[str, Any]) -> aiohttp.ClientResponse:
        headers = {name: request.headers[name] for name in PASSED_ON if name in request.headers}
        return await self.client.post(server + request.path, json=body, headers=headers)


async def relay(answer: aiohttp.ClientResponse, request: web.Request) -> web.StreamResponse:
    response = web.StreamResponse(status=answer.status, headers={"Content-Type": answer.content_type})
    await response.prepare(request)
    async for chunk in answer.content.iter_any():
        await response.write(chunk)
    return response


async def health(_: web.Request) -> web.Response:
    return web.Response()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prefill", required=True, metavar="URL", help="such as http://10.0.0.1:8001")
    parser.add_argument("--decode", required=True, metavar="URL")
    parser.add_argument("--kv-port", type=int, default=14579, help="the prefiller's kv_port")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    urls = (url if "://" in url else f"http://{url}" for url in (options.prefill, options.decode))
    proxy = Proxy(next(urls), next(urls), options.kv_port)
    application = web.Application(client_max_size=1 << 28)
    application.cleanup_ctx.append(proxy.connected)
    application.add_routes([web.get("/health", health), *(web.post(route, proxy.serve) for route in ROUTES)])
    web.run_app(application, host=options.host, port=options.port, handler_cancellation=True)


if __name__ == "__main__":
    main()
