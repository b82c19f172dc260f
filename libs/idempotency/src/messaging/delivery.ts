import { invalidKey } from '../core/identity.js';

/** From best to worst: when consumers of one delivery disagree, the worst wins. */
export const VERDICTS = ['done', 'dead', 'again'] as const;
export type Verdict = (typeof VERDICTS)[number];

/** One delivery of a message, whatever the broker. */
export interface Delivery {
  transport?: number;
  /** The subject, topic or pattern that it came by. */
  pattern?: string;
  /** The broker's own id. */
  id?: unknown;
  /** The sender waits for a reply, and hears of a failure that way. */
  expectsReply?: boolean;
  /** Whether `dead` leads somewhere that the broker provides. */
  hasDeadLetterPath?: boolean;
  /** Where to find it, for the log. */
  position?: string;
  headers(): [name: string, value: unknown][];
  /** What the running handler has asked for by hand, if it rejected the message. */
  handVerdict?(): Verdict | undefined;
  settle?(verdict: Verdict, handlerRan: boolean): void | Promise<void>;
}

export function headerOf(delivery: Delivery, name: string): unknown {
  const wanted = name.toLowerCase();
  const values = delivery
    .headers()
    .flatMap(([other, value]) => (other.toLowerCase() === wanted ? [value].flat() : []));
  if (values.length > 1) throw invalidKey('was sent more than once');
  return Buffer.isBuffer(values[0]) ? values[0].toString() : values[0];
}
