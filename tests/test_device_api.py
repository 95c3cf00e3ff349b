"""torch.xlite and torch.accelerator: devices, streams, events, memory and pinning."""

import gc
import threading
import time

import torch
from support import TestCase, filled, instantiate, sample
from torch import nn
from torch.utils.data import DataLoader

from torch_xlite.graph.tape import tapes


class TestDevices(TestCase):
    def test_xlite_is_the_accelerator(self, device):
        self.assertEqual(torch.accelerator.current_accelerator().type, "xlite")
        self.assertTrue(torch.accelerator.is_available())
        self.assertEqual(torch.accelerator.device_count(), 2)
        self.assertIs(torch.get_device_module(), torch.xlite)

    def test_properties(self, device):
        properties = torch.xlite.get_device_properties(device)
        array = torch.xlite.to_jax(torch.ones(1).to(device))
        self.assertEqual(torch.xlite.get_device_name(device), array.device.device_kind)
        self.assertEqual(properties.platform, array.device.platform)
        self.assertEqual(properties.total_memory, torch.xlite.mem_get_info(device)[1])
        dtypes = torch.accelerator.get_device_capability()["supported_dtypes"]
        self.assertIn(torch.bfloat16, dtypes)
        self.assertNotIn(torch.qint8, dtypes)

    def test_methods_named_after_the_device(self, device):
        x = sample(2).xlite()
        self.assertTrue(x.is_xlite)
        self.assertFalse(x.cpu().is_xlite)
        self.assertEqual(x.cpu(), sample(2))
        self.assertEqual(sample(2).xlite(1).device, torch.device("xlite:1"))
        self.assertTrue(nn.Linear(2, 2).xlite().weight.is_xlite)

    def test_default_device(self, device):
        torch.set_default_device(device)
        try:
            layer = nn.Linear(2, 1)
            nn.init.ones_(layer.weight)
            nn.init.constant_(layer.bias, 0.5)
            result = layer(torch.tensor([1.0, 2.0]))
        finally:
            torch.set_default_device(None)
        self.assertTrue(result.is_xlite)
        self.assertEqual(result.tolist(), [3.5])

    def test_the_current_device_is_per_thread_and_restored(self, device):
        seen = []
        with torch.xlite.device(1):
            self.assertEqual(torch.empty(1, device="xlite").device.index, 1)
            thread = threading.Thread(target=lambda: seen.append(torch.xlite.current_device()))
            thread.start()
            thread.join()
            with torch.xlite.device_of(torch.empty(1)):
                seen.append(torch.xlite.current_device())
            with torch.xlite.device_of(torch.empty(1, device="xlite:0")):
                seen.append(torch.accelerator.current_device_index())
        self.assertEqual([*seen, torch.xlite.current_device()], [0, 1, 0, 0])

    def test_bad_devices_are_refused(self, device):
        for call in (torch.xlite.set_device, torch.xlite.synchronize, torch.xlite.memory_allocated):
            with self.assertRaisesRegex(RuntimeError, "invalid device ordinal 7"):
                call(7)
            with self.assertRaisesRegex(ValueError, "Expected an xlite device"):
                call("cpu")
        with self.assertRaisesRegex(RuntimeError, "invalid device ordinal 7"):
            torch.ones(1, device="xlite:7")

    def test_a_model_split_over_two_devices(self, device):
        def run(first, second):
            top, bottom = filled(nn.Linear(3, 4)).to(first), filled(nn.Linear(4, 2)).to(second)
            loss = bottom(top(sample(5, 3).to(first)).t().to(second).t()).sum()
            loss.backward()
            self.assertEqual(loss.device, torch.device(second))
            self.assertEqual(top.weight.grad.device, torch.device(first))
            return [x.cpu() for x in (loss, top.weight.grad, bottom.weight.grad)]

        self.assertEqual(run("xlite:0", "xlite:1"), run("cpu", "cpu"))

    def test_devices_do_not_mix(self, device):
        with self.assertRaisesRegex(RuntimeError, "two devices, xlite:0 and xlite:1"):
            torch.ones(2, device="xlite:0") + torch.ones(2, device="xlite:1")

    def test_synchronize_runs_one_device(self, device):
        pending = [torch.ones(3).to(f"xlite:{index}") + 1 for index in (0, 1)]
        torch.accelerator.synchronize(1)
        self.assertEqual(torch.xlite.metrics().executions, 1)
        self.assertEqual(pending[1].tolist(), [2, 2, 2])
        self.assertEqual(torch.xlite.metrics().executions, 1)


class TestStreams(TestCase):
    def test_selecting_a_stream(self, device):
        default, side = torch.xlite.default_stream(), torch.xlite.Stream()
        self.assertNotEqual(side, default)
        with torch.xlite.stream(side), torch.xlite.stream(None):
            self.assertEqual(torch.xlite.current_stream(), side)
            self.assertEqual(torch.xlite.default_stream(), default)
        self.assertEqual(torch.xlite.current_stream(), default)
        self.addCleanup(torch.xlite.set_stream, default)
        torch.xlite.set_stream(side)
        self.assertEqual(torch.accelerator.current_stream(), side)

    def test_work_on_several_streams_is_one_program(self, device):
        side, x = torch.xlite.Stream(), torch.ones(3).to(device).requires_grad_()
        side.wait_stream(torch.xlite.current_stream())
        with torch.xlite.stream(side):
            y = x * 3
            y.record_stream(side)
        torch.xlite.current_stream().wait_event(side.record_event())
        y.sum().backward()
        self.assertEqual(x.grad.tolist(), [3, 3, 3])
        self.assertEqual(torch.xlite.metrics().executions, 1)

    def test_polling_runs_the_pending_ops(self, device):
        for count, waiter in enumerate([torch.xlite.Event(), torch.xlite.current_stream()], 1):
            _pending = torch.ones(3).to(device) + 1
            if isinstance(waiter, torch.Event):
                waiter.record()
            self.assertTrue(waiter.query())
            self.assertEqual(torch.xlite.metrics().executions, count)

    def test_timed_events_enclose_the_work(self, device):
        start, end = (torch.xlite.Event(enable_timing=True) for _ in range(2))
        before = time.perf_counter()
        start.record()
        _pending = torch.ones(3).to(device) + 1
        time.sleep(0.01)
        end.record()
        outer = 1000 * (time.perf_counter() - before)
        self.assertEqual(torch.xlite.metrics().executions, 1)
        self.assertTrue(10 <= start.elapsed_time(end) <= outer)

    def test_untimed_events_have_no_time(self, device):
        event = torch.xlite.current_stream().record_event()
        with self.assertRaisesRegex((RuntimeError, ValueError), "enable_timing"):
            event.elapsed_time(event)


class TestMemory(TestCase):
    def test_statistics_follow_storages(self, device):
        gc.collect()
        torch.xlite.reset_peak_memory_stats()
        torch.xlite.reset_accumulated_memory_stats()
        base, elsewhere = torch.xlite.memory_allocated(), torch.xlite.memory_allocated(1)
        free = torch.xlite.mem_get_info()[0]
        view = torch.empty(1000, device=device)[:10]
        self.assertEqual(torch.xlite.memory_allocated(), base + 4000)
        self.assertEqual(torch.xlite.mem_get_info()[0], free - 4000)
        self.assertEqual(torch.xlite.memory_allocated(1), elsewhere)
        del view
        self.assertEqual(torch.accelerator.memory_allocated(), base)
        self.assertEqual(torch.xlite.max_memory_allocated(), base + 4000)
        self.assertEqual(torch.xlite.memory_stats()["allocated_bytes.all.freed"], 4000)
        torch.xlite.reset_peak_memory_stats()
        self.assertEqual(torch.xlite.max_memory_reserved(), base)

    def test_empty_cache_releases_deleted_tensors(self, device):
        def held():
            arrays = tapes[torch.device(device).index].store.arrays.values()
            return sum(array.shape == (12345,) for array in arrays)

        x = torch.ones(12345).to(device) + 1
        torch.xlite.synchronize()
        self.assertEqual(held(), 1)
        del x
        torch.xlite.empty_cache()
        self.assertEqual(held(), 0)

    def test_too_large_a_tensor(self, device):
        with self.assertRaisesRegex(torch.OutOfMemoryError, "xlite out of memory"):
            torch.empty(2**50, device=device)

    def test_pinned_and_non_blocking_copies(self, device):
        pinned = sample(4).pin_memory()
        self.assertTrue(pinned.is_pinned() and pinned[1:].is_pinned())
        self.assertFalse(sample(4).is_pinned())
        moved = pinned.to(device, non_blocking=True)
        pinned.zero_()
        self.assertEqual(moved.to("cpu", non_blocking=True), sample(4))

    def test_emptying_the_host_cache_keeps_pinned_tensors(self, device):
        if not hasattr(torch.accelerator, "empty_host_cache"):
            self.skipTest("this release of torch lacks it")
        pinned = sample(3).pin_memory()
        torch.xlite.init()
        torch.accelerator.empty_host_cache()
        self.assertTrue(pinned.is_pinned())
        self.assertEqual(pinned, sample(3))

    def test_data_loader_pins(self, device):
        batches = list(DataLoader(sample(4, 2), batch_size=2, pin_memory=True))
        self.assertTrue(all(batch.is_pinned() for batch in batches))
        self.assertEqual(torch.cat(batches), sample(4, 2))


instantiate(TestDevices, globals())
instantiate(TestStreams, globals())
instantiate(TestMemory, globals())
