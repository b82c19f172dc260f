import { isUtf8 } from 'node:buffer';
import type { ExecutionContext } from '@nestjs/common';
import { invalidKey, KEY_HEADER } from '../core/identity.js';
import type { IdempotentOptions } from '../core/options.js';
import { headerOf } from './envelope.js';
import type { Envelope } from './message.js';

/** What a decoder puts in place of every byte that is not UTF-8. */
const REPLACEMENT = '\uFFFD';

/** The message's id, in a form in which different bytes are different keys. */
export async function messageKey(
  { key }: IdempotentOptions,
  context: ExecutionContext,
  envelope: Envelope,
): Promise<unknown> {
  let id: unknown;
  if (typeof key === 'function') id = await key(context);
  else if (key) id = headerOf(envelope, key);
  else id = envelope.id?.() ?? headerOf(envelope, KEY_HEADER);
  return Array.isArray(id) ? id.map((part) => exact(part, envelope)) : exact(id, envelope);
}

function exact(part: unknown, { undecoded = [] }: Envelope): unknown {
  if (Buffer.isBuffer(part)) return textOf(part);
  if (typeof part !== 'string' || !(part.includes(REPLACEMENT) || part.includes('\0'))) return part;
  const [source, ...others] = undecoded.filter((bytes) => bytes.toString() === part);
  if (source && others.every((bytes) => bytes.equals(source))) return textOf(source);
  if (!part.includes(REPLACEMENT)) return part;
  throw invalidKey('holds U+FFFD, so decoding may have made two ids one. Send the id as text');
}

/** Part of the stored format. */
function textOf(bytes: Buffer): string {
  return isUtf8(bytes) && !bytes.includes(0) ? bytes.toString() : `bytes:${bytes.toString('hex')}`;
}
