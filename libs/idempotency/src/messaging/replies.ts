/** Wrapped, because JSON would turn an undefined member of a list into null. */
interface StoredReply {
  value?: unknown;
}

/** Nest's envelopes for a reply's headers. It sends only their `data` as the reply. */
const RECORD_CLASS = /^(Rmq|Nats|Mqtt)Record$/;

export function toStoredReply(reply: unknown): StoredReply {
  const { constructor, data } = Object(reply) as { constructor?: { name: string }; data?: unknown };
  return { value: RECORD_CLASS.test(constructor?.name ?? '') ? data : reply };
}

export function readStoredReplies(json: string): unknown[] {
  // A reviver makes parsing several times slower.
  const reviver = json.includes('"type":"Buffer"') ? reviveBuffers : undefined;
  return (JSON.parse(json, reviver) as StoredReply[]).map(({ value }) => value);
}

function reviveBuffers(_: string, value: unknown): unknown {
  const { type, data } = Object(value) as { type?: string; data?: number[] };
  return type === 'Buffer' && Array.isArray(data) ? Buffer.from(data) : value;
}
