// Continues a prompt with the model that export_model.py wrote to ./model/.

import { Tokenizer } from "./tokenizer.js";

const FOLDER = new URL("model/", import.meta.url);
const page = Object.fromEntries([...document.querySelectorAll("[id]")].map((element) => [element.id, element]));
let stopping = false;

/** Without a `fraction`, the bar shows only that something is under way. */
function report(message, fraction) {
  page.status.textContent = message;
  page.status.className = "";
  if (fraction === undefined) page.progress.removeAttribute("value");
  else page.progress.value = fraction;
}

function complain(error) {
  report(error.message, 0);
  page.status.className = "problem";
}

async function fetchJson(name) {
  const response = await fetch(new URL(name, FOLDER), { cache: "no-cache" });
  if (!response.ok) throw new Error(`model/${name} is missing. Run export_model.py first.`);
  return response.json();
}

async function loadModel() {
  if (!(await navigator.gpu?.requestAdapter())) {
    throw new Error("This browser does not offer WebGPU. Open the page in one that does, over HTTPS or from localhost.");
  }
  report("Loading the model…");
  const settings = await fetchJson("settings.json");
  page.model.textContent = settings.name;
  const tokenizer = new Tokenizer(await fetchJson("tokenizer.json"));
  const { load } = await import(new URL("shadegrad.js", FOLDER));
  const megabytes = (bytes) => Math.round(bytes / 1e6);
  const plan = await load(FOLDER, undefined, {
    onProgress({ loaded, total }) {
      if (loaded === total) report("Compiling the shaders…");
      else report(`Loading the model: ${megabytes(loaded)} of ${megabytes(total)} MB`, loaded / total);
    },
  });
  return { settings, tokenizer, plan };
}

/** The largest of the logits with Gumbel noise added is a sample from their softmax. */
function pick(logits, temperature) {
  let [best, highest] = [-1, -Infinity];
  logits.forEach((logit, token) => {
    const score = temperature ? logit - temperature * Math.log(-Math.log(Math.random())) : logit;
    if (score > highest) [best, highest] = [token, score];
  });
  if (best < 0) throw new Error("The model's output is NaN.");
  return best;
}

async function generate({ settings, tokenizer, plan }, prompt, most, temperature) {
  const tokens = [...settings.start_tokens, ...tokenizer.encode(prompt)];
  if (!tokens.length || tokens.length > settings.context) {
    throw new Error(`The text has ${tokens.length} tokens, and the model takes from 1 to ${settings.context}.`);
  }
  page.given.textContent = prompt;
  page.continuation.textContent = "";

  // The plan keeps its KV cache between runs, and position 0 starts a new text.
  let position = 0;
  const feed = async (token) => (await plan.run(Int32Array.of(token), Int32Array.of(position++)))[0];
  let logits;
  for (const token of tokens) {
    if (stopping) return "Stopped.";
    report(`Reading the text: ${position} of ${tokens.length} tokens`, position / tokens.length);
    logits = await feed(token);
  }

  const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  const started = performance.now();
  let [count, speed, ending] = [0, "", ""];
  while (!ending) {
    const token = pick(logits, temperature);
    if (settings.stop_tokens.includes(token)) {
      ending = "The model ended the text";
      break;
    }
    // A string is appended as text, so nothing that the model writes becomes HTML.
    page.continuation.append(decoder.decode(tokenizer.bytes(token), { stream: true }));
    report(`Writing: ${++count} of ${most} tokens${speed}`, count / most);
    if (count === most) ending = "Done";
    else if (position === settings.context) ending = "The context is full";
    else {
      logits = await feed(token);
      speed = `, ${((1000 * count) / (performance.now() - started)).toPrecision(3)} a second`;
      if (stopping) ending = "Stopped";
    }
  }
  page.continuation.append(decoder.decode());
  return `${ending} after ${count} ${count === 1 ? "token" : "tokens"}${speed}.`;
}

function setBusy(busy) {
  page.start.disabled = busy;
  page.stop.disabled = !busy;
  stopping = false;
}

function enable(model) {
  report("Ready.", 0);
  setBusy(false);
  page.stop.onclick = () => (stopping = true);
  page.form.addEventListener("submit", () => {
    setBusy(true);
    generate(model, page.prompt.value, page.most.valueAsNumber, page.temperature.valueAsNumber)
      .then((ending) => report(ending, 1), complain)
      .finally(() => setBusy(false));
  });
}

page.form.addEventListener("submit", (event) => event.preventDefault());
loadModel().then(enable, complain);
