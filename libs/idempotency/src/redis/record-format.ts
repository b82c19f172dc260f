import { isUtf8 } from 'node:buffer';
import { SEALED_FINGERPRINT } from '../core/sealing.js';
import type { AnswerHeaders, NewRecord, RecordId } from '../core/store.js';

/** ioredis writes a command much faster if it is all text, unless that is long. */
const MAX_TEXT_BYTES = 16 * 1024;

/** Percent-encoded, so that no part can hold the separator or a cluster hash tag. */
export function redisKey(prefix: string, { clientId, key }: RecordId): string {
  return `${prefix}${encodeURIComponent(clientId)}:${encodeURIComponent(key)}`;
}

interface Head {
  /** Absent if sealed: a version without sealing then answers 503, where a mismatch is a final 422. */
  fingerprint?: string;
  status: number;
  headers: AnswerHeaders;
}

/** The script that stores it puts "record <created> " in front. */
export function encodeRecord({
  fingerprint,
  answer: { status, headers, body },
}: NewRecord): Buffer | string {
  const hex = fingerprint.equals(SEALED_FINGERPRINT) ? undefined : fingerprint.toString('hex');
  const head: Head = { fingerprint: hex, status, headers };
  const line = `${JSON.stringify(head)}\n`;
  const isShortText = body.length <= MAX_TEXT_BYTES && isUtf8(body);
  return isShortText ? line + body.toString() : Buffer.concat([Buffer.from(line), body]);
}

export function decodeRecord(value: Buffer): NewRecord & { createdAt: Date } {
  const lineEnd = value.indexOf('\n');
  const line = /^record (\d+) (.*)$/s.exec(value.toString('utf8', 0, lineEnd));
  if (!line) throw new Error('A Redis key under this prefix holds something other than a record');
  const { fingerprint, status, headers } = JSON.parse(line[2]) as Head;
  return {
    fingerprint: fingerprint === undefined ? SEALED_FINGERPRINT : Buffer.from(fingerprint, 'hex'),
    answer: { status, headers, body: value.subarray(lineEnd + 1) },
    createdAt: new Date(Number(line[1])),
  };
}
