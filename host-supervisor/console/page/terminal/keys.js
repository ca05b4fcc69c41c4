// Turns keys into the bytes that xterm would send.

const CURSOR = new Map(
  Object.entries({ ArrowUp: "A", ArrowDown: "B", ArrowRight: "C", ArrowLeft: "D", Home: "H", End: "F" }),
);
const FUNCTION = new Map(Object.entries({ F1: "P", F2: "Q", F3: "R", F4: "S" }));
const NUMBERED = new Map(
  Object.entries({
    Insert: 2,
    Delete: 3,
    PageUp: 5,
    PageDown: 6,
    F5: 15,
    F6: 17,
    F7: 18,
    F8: 19,
    F9: 20,
    F10: 21,
    F11: 23,
    F12: 24,
  }),
);
const PLAIN = new Map(Object.entries({ Enter: "\r", Backspace: "\x7f", Tab: "\t", Escape: "\x1b" }));

/** @param {string} key */
function withControl(key) {
  if (key === " ") return "\0";
  if (key === "/") return "\x1f";
  return /^[a-z@[\\\]^_]$/i.test(key) ? String.fromCharCode(key.charCodeAt(0) & 0x1f) : undefined;
}

/**
 * Returns nothing for text, which comes as input, and for what is the browser's to handle.
 * @param {Pick<KeyboardEvent, "key"> & Partial<KeyboardEvent>} event
 * @param {boolean} applicationCursor
 */
export function encodeKey({ key, shiftKey, altKey, ctrlKey, metaKey }, applicationCursor) {
  if (metaKey || (shiftKey && key === "Insert") || (ctrlKey && shiftKey && /^[a-z]$/i.test(key)))
    return undefined;
  const modifiers = 1 + (shiftKey ? 1 : 0) + (altKey ? 2 : 0) + (ctrlKey ? 4 : 0);
  const letter = CURSOR.get(key) ?? FUNCTION.get(key);
  if (letter && modifiers > 1) return `\x1b[1;${modifiers}${letter}`;
  if (letter) return `\x1b${applicationCursor || FUNCTION.has(key) ? "O" : "["}${letter}`;
  const number = NUMBERED.get(key);
  if (number) return `\x1b[${number}${modifiers > 1 ? `;${modifiers}` : ""}~`;
  if (key === "Tab" && shiftKey) return "\x1b[Z";
  // Some systems report AltGr as both, and it types text.
  if (ctrlKey && altKey) return undefined;
  const text =
    PLAIN.get(key) ?? (ctrlKey ? withControl(key) : altKey && /^[a-z0-9.]$/i.test(key) ? key : undefined);
  return text && altKey ? `\x1b${text}` : text;
}

/**
 * Pasted text must not be able to end its own brackets, or to press keys.
 * @param {string} text
 * @param {boolean} isBracketed
 */
export function encodePaste(text, isBracketed) {
  const lines = text.replace(/\r?\n/g, "\r").replace(/[^\P{Cc}\r\t]/gu, "");
  return isBracketed ? `\x1b[200~${lines}\x1b[201~` : lines;
}
