"""Continuous batching: who is in the next step of a micro-batch, and what that step measures."""

from functools import partial
from heapq import heapify, heappop, heappush
from struct import Struct
from typing import TYPE_CHECKING

from emulator.cost.pricing import Load, decode_load
from emulator.serving.group import FOREVER, Cohort
from emulator.serving.race import Race
from emulator.serving.request import Request

if TYPE_CHECKING:
    from emulator.serving.replica import Replica

Scheduled = tuple[Cohort, Request, int, int]
"""A chunk of a prompt: from one token up to another."""

_pack_gaps = Struct("4d").pack


class MicroBatch:
    """All attention groups step together, since they meet at the experts; an idle one just waits.

    Decodes come first, then prompts in chunks, first come first served. When the cache is full the
    newest request is preempted and later recomputed.
    """

    def __init__(self, replica: "Replica", lanes: int) -> None:
        self.replica = replica
        self.cohorts = [Cohort(self, group) for group in replica.groups]
        self.step = 0
        self.chunks: list[Scheduled] = []
        """Of the step in flight."""
        self.ready: dict[Cohort, None] = {}
        """Those that may have a prompt to work on."""
        self.fetched: list[tuple[Cohort, Request]] = []
        """Requests whose cache has come from the prefill pool, to join at the next step."""
        self.decoding = True
        """Whether the step in flight decodes."""
        self.decodes = 0
        self.safe_until = FOREVER
        self.gaps = bytearray()
        """Runs of gaps between tokens: the first, the growth, how many, for how many requests."""
        self._lanes = lanes
        self._budget = replica.engine.max_num_batched_tokens // lanes
        self._width = replica.width
        self._most_seats = self._budget // self._width
        self._max_running = replica.engine.max_num_seqs
        self._packs = replica.engine.packs
        # Attention groups cannot all stop for one group's prompt.
        self._mixes = replica.engine.mixes or len(self.cohorts) > 1
        self._window = replica.window
        self._slopes = replica.priced.whole.slopes
        self._endings: list[tuple[int, int, Request, Cohort]] = []
        """A heap, by the step that makes a request's last token."""
        self._knots: list[tuple[int, int, Request, Cohort]] = []
        """A heap, by the step at which a request's context reaches the window."""
        self._measured = 0
        self._late: list[Request] = []
        """Measured requests whose last token did not come from this micro-batch's last step."""
        self._last_end = 0.0
        self._pacer = self.cohorts[0]
        self._race = Race(len(self.cohorts)) if len(self.cohorts) > 1 else None

    def schedule(self) -> Load | None:
        """Form the next step, and return its load if it has prompts. If not, it has `decodes`
        requests, or there is nothing to do."""
        if self.fetched:
            self._join_fetched()
        if self.ready and not self._mixes:
            self.decoding = False
            if load := self._add_prompts(self._pacer):
                return load
        self.decoding = True
        self.step += 1
        if self._knots:
            self._pass_knots()
        if self.step > self.safe_until:
            self._make_room()
        if self._race:
            return self._schedule_groups(self._race)
        return self._add_prompts(self._pacer) if self.ready and self._mixes else None

    def decode_sizes(self) -> tuple[int, int, float, float]:
        """The arguments of the `decode_load` of the step that has just been formed."""
        pacer, step, all_rows = self._pacer, self.step, self.decodes * self._width
        return (
            self._race.most * self._width if self._race else all_rows,
            all_rows,
            pacer.base + pacer.count * step,
            self._window and pacer.near_base + pacer.near_count * step,
        )

    def steady(self) -> tuple[int, float, float]:
        """For a step with no prompts: for how many steps, this one included, the batch stays as it
        is; and by how much its context, and its context within the window, grow with each."""
        pacer, last = self._pacer, self._endings[0][0]
        if self._knots and self._knots[0][0] <= last:
            last = self._knots[0][0] - 1
        if self.safe_until < last:
            last = max(self.safe_until, self.step)
        if self._race and (self._window or pacer.count < self._race.most):  # it may be passed
            last = self._race.leads_until(self.step, last)
        return last - self.step + 1, pacer.count, pacer.near_count

    def complete(
        self, end: float, first_end: float, second_gap: float, growth: float, steps: int
    ) -> None:
        """Hand out the tokens of that many steps. From the second on, each takes `growth` longer
        than the one before."""
        self.step += steps - 1
        if self.decoding:
            if self._measured:
                gap = first_end - self._last_end
                if self._mixes:
                    self.gaps += _pack_gaps(gap, growth, steps, self._measured)
                else:  # The first gap may hold steps of prompts.
                    self.gaps += _pack_gaps(gap, 0.0, 1.0, self._measured)
                    if steps > 1:
                        self.gaps += _pack_gaps(second_gap, growth, steps - 1, self._measured)
            if self._late:
                for request in self._late:
                    self.gaps += _pack_gaps(first_end - request.last_token, 0.0, 1.0, 1.0)
                if steps > 1:
                    self.gaps += _pack_gaps(second_gap, growth, steps - 1, len(self._late))
                self._measured += len(self._late)
                self._late.clear()
            self._last_end = end

        while self._endings and self._endings[0][0] <= self.step:
            last_step, _, request, cohort = heappop(self._endings)
            self._leave(cohort, request, last_step)
            self._finish(cohort, request, end)
        if self.chunks:
            for cohort, request, _, stop in self.chunks:
                if stop == request.prompt + request.generated:
                    self._prefilled(cohort, request, end)
            self.chunks = []

    def stop_early(self, cohort: Cohort, request: Request) -> None:
        """The token that the step in flight gave this request is an end token."""
        if request in cohort.decoding:
            request.output = request.origin + self.step + 1 - request.prompt
            self._withdraw(request)
            heappush(self._endings, (self.step, request.id, request, cohort))
        else:
            request.output = request.generated + 1

    def _pass_knots(self) -> None:
        while self._knots and self._knots[0][0] <= self.step:
            *_, request, cohort = heappop(self._knots)
            request.fills_window = True
            cohort.near_base += self._window - request.origin
            cohort.near_count -= 1
            self._update_race(cohort)

    def _join_fetched(self) -> None:
        for cohort, request in self.fetched:
            request.computed = request.prompt
            self._join(cohort, request)
            if request.measured:
                self._late.append(request)
        self.fetched.clear()

    def _schedule_groups(self, race: Race) -> Load | None:
        if self.decodes:
            self._pacer = self.cohorts[race.leader(self.step)]
        load = None
        for cohort in self.ready.copy() if self.ready else ():
            if own := self._add_prompts(cohort):
                if load is None and self.decodes:
                    load = decode_load(*self.decode_sizes())
                load = self._beside(load, own) if load else own
        return load

    def _beside(self, step: Load, own: Load) -> Load:
        """With one more group's prompts. Each count is the largest group's, and the slowest
        attention counts."""
        tokens, outputs, _, rows, prefill = own[:5]
        counts = (max(tokens, step[0]), max(outputs, step[1]), step[2] + prefill, step[3])
        slower = own if self._attention_seconds(own) >= self._attention_seconds(step) else step
        return (*counts, max(prefill, step[4]), *slower[5:10], step[10] + outputs - rows)

    def _attention_seconds(self, load: Load) -> float:
        a, b, c, d, e = self._slopes
        return a * load[5] + b * load[6] + c * load[7] + d * load[8] + e * load[9]

    def _add_prompts(self, cohort: Cohort) -> Load | None:
        """Spend a group's token budget. Returns the group's load, if that has prompts."""
        count = cohort.count if self.decoding else 0
        rows = count * self._width
        budget = left = self._budget - rows
        outputs = pairs = near_pairs = prefix = 0
        while left > 0:
            if request := cohort.prefilling:
                cohort.prefilling = None
            elif cohort.loaded:
                request = cohort.loaded.popleft()
            elif not (cohort.group.waiting and (request := self._admit(cohort))):
                del self.ready[cohort]
                break
            start, stop = request.computed, request.prompt + request.generated
            if (tokens := stop - start) <= left:
                outputs += 1
            else:
                cohort.prefilling = request
                if left < budget and not self._packs:
                    break
                tokens, stop = left, start + left
            request.computed = stop
            self.chunks.append((cohort, request, start, stop))
            if request.path:
                cohort.group.cache.publish(request)
            left -= tokens
            prefix += start
            pairs += tokens * (stop + start + 1) // 2
            if window := self._window:
                low, high = min(start, window), min(stop, window)
                near_pairs += (high - low) * (high + low + 1) // 2
                near_pairs += (tokens - high + low) * window
        if not (prefill := budget - left):
            return None

        tokens, outputs = rows + prefill, rows + outputs
        context = count and cohort.base + count * self.step
        near = count and cohort.near_base + cohort.near_count * self.step
        return (
            tokens,
            outputs,
            tokens,
            rows,
            prefill,
            context,
            near,
            pairs,
            near_pairs,
            prefix,
            outputs,
        )

    def _admit(self, cohort: Cohort) -> Request | None:
        """The next waiting request that needs a prefill, if there is a seat and room for it."""
        group = cohort.group
        waiting, cache = group.waiting, group.cache
        while waiting and group.running < self._max_running and cohort.seats < self._most_seats:
            # Micro-batches take even shares, so that there is something to overlap.
            if self._lanes > 1 and cohort.seats * self._lanes >= group.running + len(waiting):
                break
            request = waiting[0]
            length = request.prompt if request.source else request.prompt + request.generated
            if not cache.admit(request, length):
                break
            waiting.popleft()
            group.running += 1
            cohort.seats += 1
            if cache.promised > cache.capacity:
                group.recheck_room()
            swapper = group.swapper
            loading = swapper and swapper.admitted(request, partial(cohort.resume, request))
            if request.source:
                self.replica.fetch(cohort, request)
                continue
            if not request.preemptions:
                request.cached = request.computed
            if not loading:
                return request
        return None

    def _prefilled(self, cohort: Cohort, request: Request, now: float) -> None:
        if not request.generated:
            request.first_token = now
        elif request.measured:
            self.gaps += _pack_gaps(now - request.last_token, 0.0, 1.0, 1.0)
        request.generated += 1
        if request.generated >= request.output:
            self._finish(cohort, request, now)
        else:
            self._join(cohort, request)
            if request.measured and self.decoding:
                self._measured += 1
            elif request.measured:
                request.last_token = now
                self._late.append(request)

    def _join(self, cohort: Cohort, request: Request) -> None:
        cache = cohort.group.cache
        computed, size = request.computed, cache.block_size
        origin = request.origin = computed - self.step
        cohort.decoding[request] = None
        cohort.count += 1
        cohort.base += origin
        cohort.phases[origin % size] += 1
        cache.held += -computed // size
        self.decodes += 1
        last_step = request.prompt + request.output - 1 - origin
        heappush(self._endings, (last_step, request.id, request, cohort))
        if window := self._window:
            request.fills_window = computed >= window
            if request.fills_window:
                cohort.near_base += window
            else:
                cohort.near_base += origin
                cohort.near_count += 1
                if window - origin <= last_step:
                    heappush(self._knots, (window - origin, request.id, request, cohort))
        if cache.promised > cache.capacity:
            cohort.group.recheck_room()
        if self._race:
            self._update_race(cohort)

    def _leave(self, cohort: Cohort, request: Request, last_step: int) -> None:
        """Stop decoding. `last_step` is the last that it took part in."""
        cache, origin = cohort.group.cache, request.origin
        computed = request.computed = origin + last_step
        request.generated = computed + 1 - request.prompt
        del cohort.decoding[request]
        cohort.count -= 1
        cohort.base -= origin
        cohort.phases[origin % cache.block_size] -= 1
        cache.held -= -computed // cache.block_size
        self.decodes -= 1
        if self._late and request in self._late:
            self._late.remove(request)
        elif request.measured:
            self._measured -= 1
            request.last_token = self._last_end
        if window := self._window:
            if request.fills_window:
                cohort.near_base -= window
            else:
                cohort.near_base -= origin
                cohort.near_count -= 1
        if self._race:
            self._update_race(cohort)

    def _finish(self, cohort: Cohort, request: Request, now: float) -> None:
        cohort.seats -= 1
        cohort.group.running -= 1
        request.finished = now
        self.replica.finished(request)

    def _make_room(self) -> None:
        """Preempt until this step's tokens fit, and work out for how long they will."""
        for cohort in self.cohorts:
            if cohort.safe_until < self.step:
                cache = cohort.group.cache
                while (free := cache.capacity - cache.used()) < 0:
                    self._preempt(cohort)
                if cache.promised <= cache.capacity or not cohort.count:
                    cohort.safe_until = FOREVER
                elif self._lanes == 1:
                    cohort.safe_until = self.step + cohort.steps_within(free)
        self.safe_until = min(cohort.safe_until for cohort in self.cohorts)

    def _preempt(self, cohort: Cohort) -> None:
        group = cohort.group
        if request := cohort.prefilling:
            cohort.prefilling = None
            length = request.prompt + request.generated
        else:
            request = next(reversed(cohort.decoding))
            self._withdraw(request)
            self._leave(cohort, request, self.step - 1)
            length = request.computed
        group.cache.keep_for_resuming(request)
        group.cache.release(request, length)
        request.preemptions += 1
        cohort.seats -= 1
        group.running -= 1
        group.waiting.appendleft(request)
        group.reconsider()

    def _update_race(self, cohort: Cohort) -> None:
        if self._race:
            a, b, _, _, _ = self._slopes
            level, slope = a * cohort.base, a * cohort.count
            if self._window:
                level, slope = level + b * cohort.near_base, slope + b * cohort.near_count
            self._race.update(cohort.group.index, cohort.count, level, slope, self.step)

    def _withdraw(self, request: Request) -> None:
        for heap in (self._endings, self._knots):
            heap[:] = [entry for entry in heap if entry[2] is not request]
            heapify(heap)
