// shadegrad's player for exported plans. Each export overwrites this file.
//
//   import { load } from "./folder/shadegrad.js";
//   const plan = await load("./folder/");
//   const [y] = await plan.run(new Float32Array(values));
//
// It has no dependencies. shadegrad's docs/export.md describes it and the manifest. MIT licence.

const FORMAT = "shadegrad-plan";
const VERSION = 1;
// The most that a device may ask of the offset of a uniform binding.
const PARAMS_ALIGNMENT = 256;
// FLOPs in one submission. A system's watchdog resets a GPU that takes seconds over one.
const SUBMISSION_WORK = 5e9;
// It is a feature of the language, which the browser has or lacks, and not one of a device.
const PACKED_DOTS = "packed_4x8_integer_dot_product";

const roundUp = (value, step) => Math.ceil(value / step) * step;
const sum = (values) => values.reduce((a, b) => a + b, 0);
const totalSize = (ranges) => sum(ranges.map(({ size }) => size));
const bytesOf = (array) => new Uint8Array(array.buffer, array.byteOffset, array.byteLength);
const failure = (message, Kind = Error) => new Kind(`shadegrad: ${message}`);

/**
 * Loads the export in a folder. Without a `device` it opens one, with the limits that the plan needs.
 * `onProgress({ loaded, total })` gets the bytes of data so far, and `signal` aborts the loading.
 */
export async function load(url, device, { onProgress, signal } = {}) {
  if (typeof url !== "string" && !(url instanceof URL)) throw failure("load needs a folder's URL", TypeError);
  if (device && !device.createBuffer) throw failure("load's second argument is no GPUDevice", TypeError);
  const folder = new URL(url, globalThis.document?.baseURI ?? globalThis.location?.href);
  folder.pathname = folder.pathname.replace(/(\/manifest\.json|\/)?$/, "/");
  const abort = new AbortController();
  const signals = AbortSignal.any([abort.signal, ...(signal ? [signal] : [])]);
  const get = (name, options) => fetchFile(new URL(name, folder), { signal: signals, ...options });

  // The other files are named by their contents, so only this one can be stale in a cache.
  const manifest = readManifest(await (await get("manifest.json", { cache: "no-cache" })).text(), folder);
  if (device) checkDevice(manifest, device, "the device", "; request it with requiredLimits and requiredFeatures");
  const plan = new Plan(manifest, device ?? (await openDevice(manifest)), !device);
  try {
    await plan[PREPARE](get, onProgress);
    signal?.throwIfAborted();
  } catch (error) {
    abort.abort();
    plan.destroy();
    throw error;
  }
  return plan;
}

async function fetchFile(url, options) {
  const response = await fetch(url, options).catch((error) => {
    options.signal.throwIfAborted();
    throw failure(`cannot fetch ${url}: ${error.message}; serve the folder over HTTP`);
  });
  if (!response.ok) throw failure(`cannot fetch ${url}: HTTP status ${response.status}`);
  return response;
}

function readManifest(text, folder) {
  let manifest;
  try {
    manifest = JSON.parse(text);
  } catch {
    // Many servers answer any unknown address with a page, which gets the message below.
  }
  if (manifest?.format !== FORMAT) throw failure(`${folder}manifest.json is not the manifest of an export`);
  if (manifest.version !== VERSION) {
    throw failure(`the manifest has version ${manifest.version}, not ${VERSION}; use the shadegrad.js beside it`);
  }
  if (manifest.language !== "wgsl") throw failure(`the shaders are ${manifest.language}, and browsers run WGSL`);
  return manifest;
}

const falls = (name, has, needs) => (name.startsWith("min") ? has > needs : has < needs);

/** `source` is an adapter or a device. */
function checkDevice(manifest, source, what, cure = "") {
  const lacks = Object.entries(manifest.limits)
    .filter(([name, needs]) => falls(name, source.limits[name], needs))
    .map(([name, needs]) => `${name} of ${needs} (it has ${source.limits[name]})`);
  for (const feature of manifest.features) {
    const offered = feature === PACKED_DOTS ? navigator.gpu.wgslLanguageFeatures : source.features;
    if (!offered?.has(feature)) lacks.push(`the feature ${feature}`);
  }
  const lanes = Math.max(0, ...manifest.shaders.map((shader) => shader.min_subgroup_size ?? 0));
  if (lanes > ((source.info ?? source.adapterInfo)?.subgroupMinSize ?? 4)) lacks.push(`subgroups of ${lanes} lanes`);
  if (lacks.length) throw failure(`${what} lacks what the plan needs: ${lacks.join(", ")}${cure}`);
}

async function openDevice(manifest) {
  if (!globalThis.navigator?.gpu) {
    throw failure("WebGPU is not available; it needs a browser that has it, and a page from HTTPS or localhost");
  }
  const adapter = await navigator.gpu.requestAdapter({ powerPreference: "high-performance" });
  if (!adapter) throw failure("WebGPU is not available: the browser offers no GPU");
  checkDevice(manifest, adapter, "this GPU", "; export it for smaller limits");
  // A limit that is asked for below its default stays at the default.
  const requiredFeatures = manifest.features.filter((feature) => feature !== PACKED_DOTS);
  return adapter.requestDevice({ requiredLimits: manifest.limits, requiredFeatures });
}

/** Does `work`, which must not wait, and rejects with whatever the device objects to. */
async function checked(device, what, work) {
  const scopes = ["validation", "internal", "out-of-memory"];
  for (const scope of scopes) device.pushErrorScope(scope);
  let errors;
  try {
    work();
  } finally {
    errors = Promise.all(scopes.map(() => device.popErrorScope()));
  }
  const error = (await errors).find(Boolean);
  if (error instanceof GPUOutOfMemoryError) throw failure(`${what}: the GPU is out of memory: ${error.message}`);
  if (error) throw failure(`${what}: ${error.message}`);
}

const PREPARE = Symbol("prepare");

class Plan {
  #ownsDevice;
  #owned = [];
  #buffers;
  #launches;
  /** For the outputs and then the error flags, the copies that bring their bytes to the host. */
  #reads;
  #staging = [];
  #last = Promise.resolve();
  #ended;

  constructor(manifest, device, ownsDevice) {
    this.manifest = manifest;
    this.device = device;
    /** Each tensor has a name, a dtype and a shape. */
    this.inputs = manifest.inputs;
    this.outputs = manifest.outputs;
    this.#ownsDevice = ownsDevice;
    device.lost.then(({ message, reason }) => {
      this.#ended ??= `the GPU device was lost (${message || reason}), and the plan's state with it; load it again`;
    });
  }

  /** Takes a flat typed array for each argument, and gives one for each result. Runs keep their order. */
  async run(...arrays) {
    const { inputs } = this.manifest;
    if (arrays.length !== inputs.length) {
      throw failure(`run got ${arrays.length} inputs; the plan takes ${inputs.length}`, TypeError);
    }
    // Copied now, so that the caller may reuse the arrays while earlier runs finish.
    const encoded = inputs.map((port, index) => encode(port, arrays[index], index));
    const results = this.#last.then(() => this.#whileAlive(() => this.#run(encoded)));
    this.#last = results.catch(() => {});
    return results;
  }

  /** Frees the buffers, and the device if `load` opened it. */
  destroy() {
    this.#ended ??= "the plan has been destroyed";
    for (const buffer of this.#owned) buffer.destroy();
    if (this.#ownsDevice) this.device.destroy();
  }

  [PREPARE](get, onProgress) {
    return this.#whileAlive(async () => {
      const { STORAGE, COPY_SRC, COPY_DST } = GPUBufferUsage;
      await checked(this.device, "allocating the buffers", () => {
        this.#buffers = this.manifest.buffers.map(({ size }) => this.#buffer(size, STORAGE | COPY_SRC | COPY_DST));
        this.#planReads();
      });
      const [kernels] = await Promise.all([
        Promise.all(this.manifest.shaders.map((shader) => this.#compile(shader, get))),
        this.#upload(get, onProgress),
      ]);
      await checked(this.device, "binding the buffers", () => this.#bind(kernels));
    });
  }

  /** A lost device fails in many ways, or in none, so the loss is what gets reported. */
  async #whileAlive(work) {
    let result;
    try {
      if (!this.#ended) result = await work();
    } catch (error) {
      // A mapping is rejected a moment before the loss is announced.
      if (error instanceof DOMException) {
        await Promise.race([this.device.lost, new Promise((go) => setTimeout(go, 200))]);
      }
      if (!this.#ended) throw error;
    }
    if (this.#ended) throw failure(this.#ended);
    return result;
  }

  #buffer(size, usage) {
    this.#owned.push(this.device.createBuffer({ size, usage }));
    return this.#owned.at(-1);
  }

  async #compile({ file, entry_point, bindings, param_blocks }, get) {
    const { device } = this;
    const code = await (await get(file)).text();
    // An automatic layout would leave out the bindings that a shader declares and never uses.
    const entries = bindings.map(({ access }) => ({ type: access === "read" ? "read-only-storage" : "storage" }));
    const slots = [...bindings, ...param_blocks].map(({ group, binding }, index) => ({
      group,
      binding,
      visibility: GPUShaderStage.COMPUTE,
      buffer: entries[index] ?? { type: "uniform" },
    }));
    let layouts, descriptor;
    await checked(device, `compiling ${file}`, () => {
      const length = Math.max(-1, ...slots.map(({ group }) => group)) + 1;
      layouts = Array.from({ length }, (_, index) =>
        device.createBindGroupLayout({ entries: slots.filter(({ group }) => group === index) }),
      );
      const module = device.createShaderModule({ code, label: file });
      const layout = device.createPipelineLayout({ bindGroupLayouts: layouts });
      descriptor = { layout, compute: { module, entryPoint: entry_point } };
    });
    const pipeline = await device.createComputePipelineAsync(descriptor).catch((error) => {
      throw failure(`compiling ${file}: ${error.message}`);
    });
    return { pipeline, layouts, slots };
  }

  /** The data passes through memory a few MiB at a time. */
  async #upload(get, onProgress) {
    const { queue } = this.device;
    const total = totalSize(this.manifest.data);
    let loaded = 0;
    for (const { file, size, ranges } of this.manifest.data) {
      const response = await get(file);
      const reader = response.body.getReader();
      const broken = (cause) => failure(`${response.url} ${cause}; copy the export again`);
      const read = () =>
        reader.read().catch((error) => {
          throw error.name === "AbortError" ? error : failure(`cannot fetch ${response.url}: ${error.message}`);
        });
      let chunk = new Uint8Array(0);
      for (const range of ranges) {
        const piece = new Uint8Array(range.size);
        for (let filled = 0; filled < piece.length; ) {
          if (!chunk.length) chunk = (await read()).value;
          if (!chunk) throw broken(`is shorter than its ${size} bytes`);
          const taken = chunk.subarray(0, piece.length - filled);
          piece.set(taken, filled);
          filled += taken.length;
          chunk = chunk.subarray(taken.length);
        }
        await checked(this.device, `uploading ${file}`, () => {
          queue.writeBuffer(this.#buffers[range.buffer], range.offset, piece);
        });
        loaded += range.size;
        onProgress?.({ loaded, total });
      }
      if (chunk.length || !(await read()).done) throw broken(`is longer than its ${size} bytes`);
      // Until a write is done, the browser holds a copy of it.
      await queue.onSubmittedWorkDone();
    }
  }

  #bind(kernels) {
    const { device, manifest } = this;
    const room = (launch) => roundUp(launch.param_bytes.length / 2, PARAMS_ALIGNMENT);
    const blocks = new Uint8Array(sum(manifest.launches.map(room)));
    const uniforms = this.#buffer(blocks.length, GPUBufferUsage.UNIFORM | GPUBufferUsage.COPY_DST);
    let offset = 0;
    this.#launches = manifest.launches.map((launch) => {
      const { pipeline, layouts, slots } = kernels[launch.shader];
      const bytes = (launch.param_bytes.match(/../g) ?? []).map((digits) => parseInt(digits, 16));
      blocks.set(bytes, offset);
      const resources = launch.bindings.map((range) => ({ ...range, buffer: this.#buffers[range.buffer] }));
      for (const block of manifest.shaders[launch.shader].param_blocks) {
        resources.push({ buffer: uniforms, offset: offset + block.offset, size: block.size });
      }
      offset += room(launch);
      const bound = slots.map((slot, index) => ({ ...slot, resource: resources[index] }));
      const bindGroups = layouts.map((layout, index) =>
        device.createBindGroup({ layout, entries: bound.filter(({ group }) => group === index) }),
      );
      return { pipeline, bindGroups, groups: launch.groups, work: launch.work };
    });
    device.queue.writeBuffer(uniforms, 0, blocks);
  }

  /** Lays everything that a run reads back out in as few staging buffers as will hold it. */
  #planReads() {
    const { outputs, error_flags } = this.manifest;
    const flags = error_flags.map(({ buffer }) => [{ buffer, offset: 0, size: 8 }]);
    const sizes = [];
    this.#reads = [...outputs.map(({ ranges }) => ranges ?? []), ...flags].map((ranges) =>
      ranges.map((range) => {
        const words = wholeWords(range);
        if (!sizes.length || sizes.at(-1) + words.size > this.device.limits.maxBufferSize) sizes.push(0);
        const at = sizes.at(-1);
        sizes[sizes.length - 1] += words.size;
        return { range, words, staging: sizes.length - 1, at };
      }),
    );
    // Even with nothing to read, a mapping shows that the work is done and that the device is alive.
    if (!sizes.length) sizes.push(4);
    this.#staging = sizes.map((size) => this.#buffer(size, GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST));
  }

  async #run(encoded) {
    const { outputs, error_flags } = this.manifest;
    const submitted = checked(this.device, "running the plan", () => this.#submit(encoded));
    const mappings = this.#staging.map((buffer) => buffer.mapAsync(GPUMapMode.READ));
    let data;
    try {
      const done = [submitted, ...mappings, this.device.queue.onSubmittedWorkDone()];
      for (const { status, reason } of await Promise.allSettled(done)) if (status === "rejected") throw reason;
      const mapped = this.#staging.map((buffer) => buffer.getMappedRange());
      data = this.#reads.map((copies) => {
        const bytes = new Uint8Array(totalSize(copies.map(({ range }) => range)));
        let filled = 0;
        for (const { range, words, staging, at } of copies) {
          bytes.set(new Uint8Array(mapped[staging], at + words.skipped, range.size), filled);
          filled += range.size;
        }
        return bytes.buffer;
      });
    } finally {
      for (const buffer of this.#staging) buffer.unmap();
    }
    const problems = error_flags.flatMap(({ message }, index) => {
      const [raised, value] = new Int32Array(data[outputs.length + index]);
      return raised ? [message.replace("{}", value)] : [];
    });
    if (problems.length) throw failure(problems.join("; "), RangeError);
    return outputs.map((port, index) => decode(port, data[index]));
  }

  #submit(encoded) {
    const { device, manifest } = this;
    manifest.inputs.forEach(({ ranges = [] }, index) => {
      let taken = 0;
      for (const range of ranges) {
        const { offset, size, skipped } = wholeWords(range);
        let bytes = encoded[index].subarray(taken, (taken += range.size));
        if (size > range.size) {
          const padded = new Uint8Array(size);
          padded.set(bytes, skipped);
          bytes = padded;
        }
        device.queue.writeBuffer(this.#buffers[range.buffer], offset, bytes);
      }
    });
    let encoder = device.createCommandEncoder();
    for (const { buffer } of manifest.error_flags) encoder.clearBuffer(this.#buffers[buffer]);
    let pass = encoder.beginComputePass();
    let queued = 0;
    // WebGPU orders the dispatches of a pass by itself, so the manifest's barriers are not needed.
    for (const { pipeline, bindGroups, groups, work } of this.#launches) {
      if (queued && queued + work > SUBMISSION_WORK) {
        pass.end();
        device.queue.submit([encoder.finish()]);
        encoder = device.createCommandEncoder();
        pass = encoder.beginComputePass();
        queued = 0;
      }
      queued += work;
      pass.setPipeline(pipeline);
      bindGroups.forEach((group, index) => pass.setBindGroup(index, group));
      pass.dispatchWorkgroups(...groups);
    }
    pass.end();
    for (const { range, words, staging, at } of this.#reads.flat()) {
      encoder.copyBufferToBuffer(this.#buffers[range.buffer], words.offset, this.#staging[staging], at, words.size);
    }
    device.queue.submit([encoder.finish()]);
  }
}

/** WebGPU copies only whole words of four bytes. */
function wholeWords({ offset, size }) {
  const skipped = offset % 4;
  return { offset: offset - skipped, size: roundUp(skipped + size, 4), skipped };
}

const float = new Float32Array(1);
const floatBits = new Uint32Array(float.buffer);

function roundToEven(value) {
  const rounded = Math.round(value);
  return rounded - value === 0.5 ? rounded - (rounded % 2) : rounded;
}

function toHalf(value) {
  if (Number.isNaN(value)) return 0x7e00;
  float[0] = value;
  const sign = (floatBits[0] >>> 16) & 0x8000;
  const exponent = Math.max(((floatBits[0] >>> 23) & 0xff) - 127, -14);
  // The leading 1 of the mantissa carries into the exponent, and so does rounding up.
  const bits = (exponent + 14) * 1024 + roundToEven(Math.abs(value) * 2 ** (10 - exponent));
  return sign | Math.min(bits, 0x7c00);
}

function fromHalf(bits) {
  const [exponent, mantissa] = [(bits >> 10) & 31, bits & 1023];
  const finite = exponent ? (1024 + mantissa) * 2 ** (exponent - 25) : mantissa * 2 ** -24;
  return (bits & 0x8000 ? -1 : 1) * (exponent < 31 ? finite : mantissa ? NaN : Infinity);
}

function toBfloat(value) {
  if (Number.isNaN(value)) return 0x7fc0;
  float[0] = value;
  return (floatBits[0] + 0x7fff + ((floatBits[0] >>> 16) & 1)) >>> 16;
}

function fromBfloat(bits) {
  floatBits[0] = bits << 16;
  return float[0];
}

const same = (array) => array;
const each = (Kind, convert) => (array) => {
  const converted = new Kind(array.length);
  for (let index = 0; index < array.length; index++) converted[index] = convert(array[index]);
  return converted;
};

/** For each dtype: the array that holds its bits, the arrays that `run` takes, and what it gives. */
const TYPES = {
  f32: { Stored: Float32Array, takes: { Float32Array: same }, gives: same },
  i32: { Stored: Int32Array, takes: { Int32Array: same }, gives: same },
  bool: { Stored: Uint8Array, takes: { Uint8Array: each(Uint8Array, Boolean) }, gives: same },
  f16: {
    Stored: Uint16Array,
    takes: { Float32Array: each(Uint16Array, toHalf), Float16Array: each(Uint16Array, toHalf), Uint16Array: same },
    gives: each(Float32Array, fromHalf),
  },
  bf16: {
    Stored: Uint16Array,
    takes: { Float32Array: each(Uint16Array, toBfloat), Uint16Array: same },
    gives: each(Float32Array, fromBfloat),
  },
};
/** A quantised tensor is the bytes of its blocks. */
const BLOCKS = { takes: { Uint8Array: same } };

const countOf = ({ shape }) => shape.reduce((a, b) => a * b, 1);

function isDense({ shape, strides, offset }) {
  return !offset && shape.every((n, axis) => n === 1 || strides[axis] === countOf({ shape: shape.slice(axis + 1) }));
}

/** Calls `visit` with the flat index and the address of each element. */
function walk({ shape, strides, offset }, visit) {
  let index = 0;
  const descend = (axis, address) => {
    if (axis === shape.length) return visit(index++, address);
    for (let step = 0; step < shape[axis]; step++) descend(axis + 1, address + step * strides[axis]);
  };
  descend(0, offset);
}

/** The bytes for a port's ranges, in memory of their own. */
function encode(port, array, index) {
  const came = array?.[Symbol.toStringTag] ?? (Array.isArray(array) ? "Array" : array === null ? "null" : typeof array);
  if (!port.dtype) {
    if (array == null) return null;
    throw failure(`input ${index} was None at the capture; give null in place of the ${came}`, TypeError);
  }
  const what = `input ${index} (${port.name}) is ${port.dtype} of shape [${port.shape.join(", ")}]`;
  const { Stored, takes } = TYPES[port.dtype] ?? BLOCKS;
  if (!ArrayBuffer.isView(array) || !takes[came]) {
    throw failure(`${what}; give ${Object.keys(takes).join(" or ")}, not ${came}`, TypeError);
  }
  const size = totalSize(port.ranges);
  const length = Stored ? countOf(port) : size;
  if (array.length !== length) {
    throw failure(`${what}; give ${length} ${Stored ? "values" : "bytes"}, not ${array.length}`, RangeError);
  }
  const values = takes[came](array);
  if (!Stored || isDense(port)) return bytesOf(values).slice();
  const spread = new Stored(size / Stored.BYTES_PER_ELEMENT);
  walk(port, (flat, address) => (spread[address] = values[flat]));
  return bytesOf(spread);
}

function decode(port, buffer) {
  if (!port.dtype) return "number" in port ? Number(port.number) : port.value;
  if (!TYPES[port.dtype]) return new Uint8Array(buffer);
  const { Stored, gives } = TYPES[port.dtype];
  const stored = new Stored(buffer);
  if (isDense(port)) return gives(stored);
  const values = new Stored(countOf(port));
  walk(port, (flat, address) => (values[flat] = stored[address]));
  return gives(values);
}
