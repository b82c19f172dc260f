import type { Attempt } from './attempt.js';

/**
 * From best to worst: when handlers of one delivery disagree, the worst wins. After `wait` and
 * `retry` the message is tried once more, but only `retry` is its own fault and uses up an attempt.
 */
export const VERDICTS = ['done', 'drop', 'wait', 'retry'] as const;
export type Verdict = (typeof VERDICTS)[number];

/** The arguments of one of Nest's message handlers. */
export type Message<Context = object> = [data: unknown, context: Context];

/** A broker that keeps a message until it is acknowledged. */
export interface Broker<Context extends object = object> {
  readonly queue: {
    /** Why the server's settings could lose a message, if they could. */
    problem(hasDeadLetterHook: boolean): string | undefined;
    /** Rejects if the broker would discard a message that is dropped now. */
    assertKeepsDeadLetters?(): Promise<void>;
  };
  /** Whether the sender waits for a reply, and so hears of a failure. */
  isRequest(context: Context): boolean;
  /** A context for one handler, through which nothing can be acknowledged early. */
  deferAcks(context: Context, attempt: Attempt): Context;
  /** `abort` is called when the broker wants the message back, or has taken it. */
  track(context: Context, abort: (reason: unknown) => void): Delivery<Context>;
  /** Resolves once closing the connection can lose no message. */
  beforeClose?(): Promise<void>;
}

/** One delivery, from its arrival until the broker is answered. */
export interface Delivery<Context = object> {
  /** Attempts that earlier deliveries have used. */
  readonly attempts: number;
  /** How many attempts the broker would allow before it dropped the message. */
  readonly maxAttempts: number;
  /** It has used up its deliveries, so the broker would discard it if this process crashed. */
  readonly isLastChance: boolean;
  /** Whether a failure is retried through the broker, rather than in this process. */
  readonly redelivers: boolean;
  /** Decodes it again, since a pipe or a handler may have changed the payload. */
  fresh(attempts: number): Promise<Message<Context>>;
  /** With `wait` or `retry`, the broker gets the message back. */
  settle(verdict: Verdict, attempts: number, isStopping: boolean): Promise<void>;
}

export interface Deserializer {
  deserialize(value: unknown, options: object): Promise<{ data: unknown }> | { data: unknown };
}

/** A copy of one of Nest's contexts, with `replacement` in place of `member`. */
export function replacing<T extends object>(context: T, member: object, replacement: object): T {
  const { args } = context as { args: unknown[] };
  const copy = Object.create(Object.getPrototypeOf(context) as object) as T;
  return Object.assign(copy, context, {
    args: args.map((arg) => (arg === member ? replacement : arg)),
  });
}

/** A copy of one of Nest's contexts, in which `member` has some of its methods replaced. */
export function withMethodsOf<T extends object>(context: T, member: object, methods: object): T {
  const view = new Proxy(member, {
    get(_, name) {
      const value: unknown = Reflect.get(Object.hasOwn(methods, name) ? methods : member, name);
      return typeof value === 'function' ? (value.bind(member) as unknown) : value;
    },
  });
  return replacing(context, member, view);
}
