/** A buffer that is longer goes to the socket as it is. */
const MAX_COPIED_BYTES = 16 * 1024;

const NOT_ASCII = /[^\0-\x7f]/;

/** The end of a `Bind`, which asks for results as text, and then an `Execute` of all rows. */
const ENDING = '\0\0E\0\0\0\x09\0\0\0\0\0';

export interface Socket {
  readonly writable: boolean;
  write(bytes: Buffer | string, encoding?: 'latin1'): unknown;
}

/**
 * The protocol's messages of one round trip, which pg would write one by one. Small parts are kept
 * as text with one character for each byte, since V8 joins that faster than Node fills a buffer.
 */
export class Outgoing implements Socket {
  readonly writable = true;
  private readonly chunks: (Buffer | string)[] = [];
  private text = '';

  write(bytes: Buffer | string): void {
    if (typeof bytes === 'string') this.text += bytes;
    else if (bytes.length <= MAX_COPIED_BYTES) this.text += bytes.toString('latin1');
    else {
      // V8 collects its whole heap for every few dozen megabytes of buffers, so none is copied.
      this.chunks.push(this.text, bytes);
      this.text = '';
    }
  }

  parse(name: string, sql: string): void {
    const bytes = utf8(sql);
    this.text += `P${int32(8 + name.length + bytes.length)}${name}\0`;
    this.write(bytes);
    this.text += '\0\0\0';
  }

  /** Runs a parsed statement. Buffers are sent in the binary format. */
  execute(name: string, values: (string | Buffer)[]): void {
    const encoded = values.map((value) => (typeof value === 'string' ? utf8(value) : value));
    const length = encoded.reduce((sum, { length }) => sum + 6 + length, 12 + name.length);
    const count = String.fromCharCode(values.length >> 8, values.length & 255);
    this.text += `B${int32(length)}\0${name}\0${count}`;
    for (const value of values) this.text += typeof value === 'string' ? '\0\0' : '\0\x01';
    this.text += count;
    for (const bytes of encoded) {
      this.text += int32(bytes.length);
      this.write(bytes);
    }
    this.text += ENDING;
  }

  sendTo(socket: Socket): void {
    for (const chunk of [...this.chunks, this.text])
      if (socket.writable) socket.write(chunk, 'latin1');
  }
}

function utf8(text: string): Buffer | string {
  return NOT_ASCII.test(text) ? Buffer.from(text) : text;
}

function int32(value: number): string {
  return String.fromCharCode(value >>> 24, (value >> 16) & 255, (value >> 8) & 255, value & 255);
}
