"""Makes a method raise for a request whose prompt is `raise in FAULT`, and for no other."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader


@dataclass(frozen=True, kw_only=True)
class InjectionPoint:
    fault: str
    target: str  # module:Class.method
    get_prompts: Callable  # from the method's arguments to the prompts of their requests

    def patch_module(self, module):
        class_name, method_name = self.target.partition(":")[2].split(".")
        owner = getattr(module, class_name)
        original = getattr(owner, method_name)

        def raise_for_marked_request(*args, **kwargs):
            if f"raise in {self.fault}" in self.get_prompts(*args, **kwargs):
                raise RuntimeError("injected")
            return original(*args, **kwargs)

        setattr(owner, method_name, raise_for_marked_request)


def install_import_hook(injection_points):
    """Patch each module when it is imported, so that front ends still import no torch."""
    exec_module = SourceFileLoader.exec_module

    def exec_and_patch(loader, module):
        exec_module(loader, module)
        for point in injection_points:
            if point.target.startswith(f"{module.__name__}:"):
                point.patch_module(module)

    SourceFileLoader.exec_module = exec_and_patch
