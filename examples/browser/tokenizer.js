// Byte-level BPE from a tokenizer.json, as GPT-2 and SmolLM2 have it.

// JavaScript's \s is not Unicode's: it has U+FEFF and lacks U+0085.
const WORDS =
  /'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\p{White_Space}\p{L}\p{N}]+|\p{White_Space}+(?!\P{White_Space})|\p{White_Space}+/gu;

/** The vocabulary spells each byte as one printable letter. Those that are not printable move up past 255. */
const LETTERS = [];
for (let byte = 0, moved = 256; byte < 256; byte++) {
  const printable = (byte > 32 && byte < 127) || (byte > 160 && byte !== 173);
  LETTERS.push(String.fromCharCode(printable ? byte : moved++));
}
const BYTES = new Map(LETTERS.map((letter, byte) => [letter, byte]));
const utf8 = new TextEncoder();

export class Tokenizer {
  #ids;
  #texts;
  #ranks;
  #added;
  #addedPattern;
  #splitsDigits;

  constructor({ model, added_tokens: added, normalizer, pre_tokenizer: splitter }) {
    const steps = splitter?.pretokenizers ?? [splitter];
    const [first, last] = [steps[0], steps.at(-1)];
    this.#splitsDigits = steps.length === 2 && first.type === "Digits" && first.individual_digits;
    const known =
      model.type === "BPE" &&
      !(normalizer || model.ignore_merges || model.unk_token || model.byte_fallback) &&
      (steps.length === 1 || this.#splitsDigits) &&
      last?.type === "ByteLevel" &&
      last.use_regex !== false &&
      !last.add_prefix_space &&
      !added.some((token) => token.lstrip || token.rstrip || token.single_word);
    if (!known) throw new Error("This page reads only tokenizers of SmolLM2's or GPT-2's kind.");

    this.#ids = new Map(Object.entries(model.vocab));
    this.#texts = new Map([...this.#ids].map(([text, id]) => [id, text]));
    this.#ranks = new Map(model.merges.map((pair, rank) => [Array.isArray(pair) ? pair.join(" ") : pair, rank]));
    this.#added = new Map(added.map(({ content, id }) => [content, id]));
    for (const [content, id] of this.#added) this.#texts.set(id, spell(content).join(""));
    const longestFirst = [...this.#added.keys()].sort((a, b) => b.length - a.length);
    const escaped = longestFirst.map((text) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
    this.#addedPattern = new RegExp(`(${escaped.join("|") || "(?!)"})`);
  }

  /** The text of a special token becomes that token. */
  encode(text) {
    return text.split(this.#addedPattern).flatMap((part, index) => {
      if (index % 2) return this.#added.get(part);
      const pieces = this.#splitsDigits ? part.split(/(\p{N})/u) : [part];
      return pieces.flatMap((piece) => piece.match(WORDS) ?? []).flatMap((word) => this.#merge(word));
    });
  }

  /** A token's UTF-8, which may be part of a character. A streaming TextDecoder puts the parts together. */
  bytes(id) {
    return Uint8Array.from(this.#texts.get(id) ?? "", (letter) => BYTES.get(letter));
  }

  #merge(word) {
    // SmolLM2 has no token for a few control bytes, and leaves them out.
    const parts = spell(word).filter((letter) => this.#ids.has(letter));
    const rankAt = (at) => this.#ranks.get(`${parts[at]} ${parts[at + 1] ?? ""}`) ?? Infinity;
    const ranks = parts.map((_, at) => rankAt(at));
    for (;;) {
      const at = ranks.reduce((best, rank, index) => (rank < ranks[best] ? index : best), 0);
      if (!(ranks[at] < Infinity)) return parts.map((part) => this.#ids.get(part));
      parts.splice(at, 2, parts[at] + parts[at + 1]);
      ranks.splice(at, 2, rankAt(at));
      if (at) ranks[at - 1] = rankAt(at - 1);
    }
  }
}

function spell(text) {
  return Array.from(utf8.encode(text), (byte) => LETTERS[byte]);
}
