"""From a template to WGSL, GLSL and SPIR-V."""
