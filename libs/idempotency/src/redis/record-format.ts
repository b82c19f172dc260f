import { SEALED_FINGERPRINT } from '../core/sealing.js';
import type { AnswerHeaders, NewRecord, RecordId } from '../core/store.js';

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
}: NewRecord): Buffer {
  const hex = fingerprint.equals(SEALED_FINGERPRINT) ? undefined : fingerprint.toString('hex');
  const head: Head = { fingerprint: hex, status, headers };
  return Buffer.concat([Buffer.from(`${JSON.stringify(head)}\n`), body]);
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
