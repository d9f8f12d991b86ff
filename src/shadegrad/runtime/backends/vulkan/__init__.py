"""The Vulkan backend: SPIR-V pipelines, explicit barriers and our own memory management."""

from shadegrad.runtime.backends.vulkan.discovery import adapters

__all__ = ["adapters"]
