"""One SGLang or vLLM server, as an engine behind the router.

A call samples one chunk, and ends with "abort" if the request has more to come. No chunk spans a push, so each token's
version is known without trusting a server to track it.
"""

import asyncio
import contextlib
import hashlib
import math
import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from temper import token_sets
from temper.credentials import bearer
from temper.engine.remote.config import RemoteConfig
from temper.engine.remote.connection import Connection, Refused
from temper.engine.remote.protocol import Chunk, ServerInfo, Snapshots, WeightSnapshot
from temper.engine.remote.servers import adapter_for
from temper.engine.transfer import wire_bytes
from temper.errors import InputError, JobError
from temper.generation import ROUTE_TYPE, EngineLost, FinishReason, Generation, Request, Route, check_tokens
from temper.models.config import BaseModelConfig, ModelConfig

_MAX_STOPS = 4
"""vLLM refuses more. Any further ones are found here, once the chunk has come."""
_ABORT_SECONDS, _BUSY_SECONDS, _RELEASE_SECONDS = 0.2, 1.0, 5.0


class RemoteEngine:
    """It samples only after `describe` and a first push."""

    def __init__(
        self, url: str, config: RemoteConfig, model: BaseModelConfig, snapshots: Snapshots, *, routes: bool
    ) -> None:
        self.url, self.config, self.model, self._wants_routes = url, config, model, routes
        self._connection = Connection(url, bearer(config.api_key_env), config.request_timeout)
        self.adapter = adapter_for(config.kind)(self._connection, config.weights, config.address, snapshots.new_sender)
        self._snapshots, self.pushed_bytes = snapshots, 0
        self.name, self.context_length = f"{self.adapter.NAME} at {url}", model.context_length
        self._version, self._label, self._in_flight = 0, "", 0
        self._slots = asyncio.Semaphore(config.max_requests)
        self._accepts_requests, self._is_idle = asyncio.Event(), asyncio.Event()

    async def describe(self) -> ServerInfo:
        with self._checking_format():
            info = await self.adapter.describe()
            self.context_length = min(self.context_length, info.context_length)
        return info

    async def generate(self, request: Request) -> Generation:
        self._check(request)
        budget = min(request.max_new_tokens, self.context_length - len(request.prompt))
        size = min(budget, self.config.chunk_tokens)
        stops = request.stop_strings[:_MAX_STOPS] if request.stop_when else ()
        async with contextlib.nullcontext() if request.urgent else self._slots:
            while not self._accepts_requests.is_set():
                await self._accepts_requests.wait()
            output = await self._sample(replace(request, max_new_tokens=size, stop_strings=stops))
        length, reason = _end(request, output.tokens, budget)
        routes = slice(max(0, len(request.prompt) + length - 1 - request.routes_from))
        output = replace(output.part(slice(length), routes), finish_reason=reason)
        if request.on_tokens and output.tokens:
            request.on_tokens(output)
        return output

    async def update_weights(self, weights: WeightSnapshot, version: int) -> None:
        async with contextlib.nullcontext(version) if weights.is_first else self._snapshots.held(version) as newest:
            await self._push(weights, newest)
        self.pushed_bytes = sum(wire_bytes(name, shape) for name, shape in weights.shapes.items())

    async def _push(self, weights: WeightSnapshot, version: int) -> None:
        self._accepts_requests.clear()
        try:
            with self._checking_format():
                await self._drain()
                self._label = f"temper-{version}-{uuid.uuid4().hex[:8]}"
                await self.adapter.update(weights, self._label)
        except Refused as error:
            await self._ask_label()  # If the push has killed it, it is lost and not merely unwilling.
            seen = f", and read {weights.path}" if weights.path else ""
            raise JobError(f"{error}. It must serve this run's model, unquantized{seen}") from None
        self._version = version
        self._accepts_requests.set()

    async def heartbeat(self) -> Mapping[str, int]:
        """A server that is loading weights may be silent for minutes. The push itself then notices its loss."""
        if self._accepts_requests.is_set():
            expected = self._label
            label = await self._ask_label()
            if self._label == expected:
                _check_label(label, expected)
        return {"running_sequences": self._in_flight, "weights_version": self._version}

    async def close(self) -> None:
        with contextlib.suppress(JobError, TimeoutError):
            async with asyncio.timeout(_RELEASE_SECONDS):
                await self.adapter.release()
        await self._connection.close()

    def _check(self, request: Request) -> None:
        check_tokens(request.prompt, self.model.vocab_size)
        if not request.prompt:
            raise InputError("the prompt is empty")
        if (size := len(request.prompt)) >= self.context_length:
            raise InputError(f"a prompt of {size} tokens fills the context of {self.context_length} of {self.name}")
        if request.max_new_tokens < 1:
            raise InputError("max_new_tokens must be at least 1")
        if request.allowed or request.top_logprobs:
            wanted = "constrained output" if request.allowed else "top_logprobs"
            raise InputError(f"{wanted} needs Temper's own engine, and this run samples on {self.adapter.NAME}")

    async def _sample(self, request: Request) -> Generation:
        salt = hashlib.sha256(f"{self._label} {request.cache_salt}".encode()).hexdigest()[:32]
        self._in_flight += 1
        self._is_idle.clear()
        try:
            with self._checking_format():
                chunk = await self.adapter.sample(replace(request, cache_salt=salt), routes=self._wants_routes)
                return self._to_generation(chunk, request)
        except Refused as error:
            if error.status not in (429, 503):
                raise EngineLost(str(error)) if error.status >= 500 else error from None
        finally:
            self._in_flight -= 1
            if not self._in_flight:
                self._is_idle.set()
        await asyncio.sleep(_BUSY_SECONDS)
        return Generation()

    def _to_generation(self, chunk: Chunk, request: Request) -> Generation:
        if chunk.label is not None:
            _check_label(chunk.label, self._label)
        tokens, vocab = chunk.tokens, self.model.vocab_size
        if not tokens:
            return Generation()
        if len(tokens) > request.max_new_tokens or not 0 <= min(tokens) <= max(tokens) < vocab:
            raise ValueError("too many tokens, or one outside the vocabulary")
        if len(chunk.logprobs) != len(tokens) or not all(map(math.isfinite, chunk.logprobs)):
            raise ValueError("not a finite log-prob for each token")
        output = Generation(tokens, chunk.logprobs, [self._version] * len(tokens), cached_tokens=chunk.cached_tokens)
        if chunk.top_p_sets is not None:
            output.top_p_sets = [
                _packed(kept, token, vocab) for kept, token in zip(chunk.top_p_sets, tokens, strict=True)
            ]
        if self._wants_routes:
            output.routes = self._routes(chunk, len(request.prompt) + len(tokens) - 1 - request.routes_from)
            if output.routes is None and chunk.was_aborted:  # A preempted request has lost them.
                return Generation()
            if output.routes is None:
                advice = "Start it with --enable-return-routed-experts"
                raise Refused(f"engine.routing_replay needs each token's experts from {self.name}. {advice}")
        return output

    def _routes(self, chunk: Chunk, positions: int) -> list[Route] | None:
        """Servers give a row for every layer, and Temper keeps those of the layers with experts."""
        model, layers = self.model, self.model.num_hidden_layers
        assert isinstance(model, ModelConfig) and model.experts is not None
        shape = positions, layers, model.experts.num_experts_per_tok
        if chunk.experts is None or chunk.experts.size != math.prod(shape):
            return None
        experts = chunk.experts.reshape(shape)[:, list(filter(model.has_experts, range(layers)))]
        if ((experts < 0) | (experts >= (count := model.experts.n_routed_experts))).any():  # Kernels index by them.
            raise Refused(f"{self.name} routed a token to an expert that is not among the model's {count}")
        return [position.tobytes() for position in experts.astype(ROUTE_TYPE)]

    async def _drain(self) -> None:
        """Waits for the requests in flight. It aborts repeatedly, since one may still be on its way to the server."""
        while self._in_flight:
            if self.config.on_push == "abort":
                await self.adapter.abort_all()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._is_idle.wait(), _ABORT_SECONDS)

    async def _ask_label(self) -> str | None:
        try:
            with self._checking_format():
                return await self.adapter.label()
        except Refused as error:
            raise EngineLost(str(error)) from None

    @contextlib.contextmanager
    def _checking_format(self) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise Refused(f"{self.url} does not answer as {self.adapter.NAME} does: {error!r:.200}") from None


def _check_label(label: str | None, expected: str) -> None:
    if label != expected:
        raise EngineLost(f"it has other weights ({label!r:.80}), so it was restarted or another run uses it")


def _packed(kept: Iterable[int], token: int, vocab: int) -> token_sets.TopPSet:
    mask = np.zeros(vocab, np.bool_)
    mask[list(kept)] = True
    if not mask[token]:
        raise ValueError("a token outside its own top-p set")
    return token_sets.pack(mask)


def _end(request: Request, tokens: list[int], budget: int) -> tuple[int, FinishReason]:
    """How many of the tokens count, and why the output ends. The server's own reason is ignored.

    It may have stopped at an EOS that is not ours, or at a stop string in the reasoning. Then the request goes on.
    """
    so_far = []
    for token in tokens:
        so_far.append(token)
        if token in request.stop_tokens or (request.stop_when and request.stop_when(so_far)):
            return len(so_far), "stop"
    return len(tokens), "length" if len(tokens) == budget else "abort"
