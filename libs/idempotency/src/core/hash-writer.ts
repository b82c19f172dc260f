import { createHash, type Hash, hash } from 'node:crypto';

const PIECE_BYTES = 16_384;

/** Up to this length, a loop copies text faster than a call into Node does. */
const SHORT_TEXT = 64;

/** A quote, a backslash, a control character, or what may be a lone surrogate. */
const MAY_NEED_ESCAPE = /[^ !#-[\]-\ud7ff]/;

/** The buffer of the last writer that finished. A `toJSON()` may start a second writer meanwhile. */
let spare: Buffer | undefined;

/**
 * The SHA-256 of JSON text that is written bit by bit. Joining the bits as strings would leave
 * several times the text's size in garbage.
 */
export class HashWriter {
  private readonly piece = spare ?? Buffer.alloc(PIECE_BYTES);
  private length = 0;
  private earlierPieces?: Hash;

  constructor() {
    spare = undefined;
  }

  punctuation(character: '[' | ']' | '{' | '}' | ',' | ':' | '"'): void {
    if (this.length === PIECE_BYTES) this.flush();
    this.piece[this.length++] = character.charCodeAt(0);
  }

  literal(text: string): void {
    if (!this.copyIfPlain(text)) this.encode(text);
  }

  /** Writes what `JSON.stringify(text)` gives. */
  string(text: string): void {
    this.punctuation('"');
    if (!this.copyIfPlain(text)) {
      this.encode(MAY_NEED_ESCAPE.test(text) ? JSON.stringify(text).slice(1, -1) : text);
    }
    this.punctuation('"');
  }

  digest(): Buffer {
    const rest = this.piece.subarray(0, this.length);
    // By way of text, the bytes come from Node's pool, which is cheaper than a buffer of their own.
    const hex = this.earlierPieces?.update(rest).digest('hex') ?? hash('sha256', rest);
    spare = this.piece;
    return Buffer.from(hex, 'hex');
  }

  /** Plain text is short, is ASCII, and needs no escapes. */
  private copyIfPlain(text: string): boolean {
    const { piece, length } = this;
    if (text.length > SHORT_TEXT || length + text.length > PIECE_BYTES) return false;
    for (let i = 0; i < text.length; i++) {
      const code = text.charCodeAt(i);
      if (code < 0x20 || code > 0x7f || code === 0x22 || code === 0x5c) return false;
      piece[length + i] = code;
    }
    this.length += text.length;
    return true;
  }

  private encode(text: string): void {
    const mostBytes = 3 * text.length;
    if (this.length + mostBytes > PIECE_BYTES) this.flush().update(text);
    else this.length += this.piece.write(text, this.length);
  }

  private flush(): Hash {
    const written = this.piece.subarray(0, this.length);
    this.length = 0;
    return (this.earlierPieces ??= createHash('sha256')).update(written);
  }
}
