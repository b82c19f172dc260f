/** A buffer that is longer goes to the socket as it is. */
export const MAX_COPIED_BYTES = 64 * 1024;

/** The end of a `Bind`, which asks for results as text, and then an `Execute` of all rows. */
const ENDING = Buffer.from('\0\0E\0\0\0\x09\0\0\0\0\0', 'latin1');

function isLarge(value: string | Buffer): boolean {
  return typeof value !== 'string' && value.length > MAX_COPIED_BYTES;
}

/**
 * Adds the protocol's messages that run a parsed statement. pg's own writer would copy a large
 * answer, and V8 collects its whole heap for every few dozen megabytes of buffers.
 */
export function bindAndExecute(name: string, values: (string | Buffer)[], to: Buffer[]): void {
  let [length, uncopied] = [12 + name.length, 0];
  for (const value of values) {
    length += 6 + Buffer.byteLength(value);
    if (isLarge(value)) uncopied += value.length;
  }
  const bytes = Buffer.allocUnsafe(length - uncopied + ENDING.length - 1);
  let at = bytes.writeInt32BE(length, bytes.write('B', 'latin1'));
  at += bytes.write(`\0${name}\0`, at, 'latin1');
  at = bytes.writeInt16BE(values.length, at);
  for (const value of values) at = bytes.writeInt16BE(typeof value === 'string' ? 0 : 1, at);
  at = bytes.writeInt16BE(values.length, at);
  let sent = 0;
  for (const value of values) {
    at = bytes.writeInt32BE(Buffer.byteLength(value), at);
    if (isLarge(value)) to.push(bytes.subarray(sent, (sent = at)), value as Buffer);
    else at += typeof value === 'string' ? bytes.write(value, at) : value.copy(bytes, at);
  }
  bytes.set(ENDING, at);
  to.push(sent === 0 ? bytes : bytes.subarray(sent));
}
