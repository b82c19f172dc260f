import { Outgoing, type Socket } from './outgoing.js';
import type { PgClient } from './pg.js';
import { forgetPrepared, nameOf, preparedNames } from './prepared.js';

/** An internal statement. It selects only text, which no driver or type parser changes. */
export type Statement = readonly [text: string, ...values: (string | Buffer)[]];

export type Row = (string | null)[];

export interface Reply {
  /** The first word of the command tag, which is how an aborted `COMMIT` shows: as `ROLLBACK`. */
  command: string;
  rowCount: number;
  rows: Row[];
}

/** Few tags are ever read, so each is parsed only then. */
class TaggedReply implements Reply {
  constructor(
    private readonly tag: string,
    readonly rows: Row[],
  ) {}

  get command(): string {
    return /^\w*/.exec(this.tag)![0];
  }

  get rowCount(): number {
    return Number(/\d*$/.exec(this.tag)![0]);
  }
}

/** The app's own statement, as it was handed to pg. */
export interface AppQuery {
  query: unknown;
  values: unknown;
}

/** Internal statements and then, perhaps, one of the app's. An error skips the rest. */
export interface Pipeline {
  internal: Statement[];
  app?: AppQuery;
  /** The name under which the connection keeps the app's statement prepared. */
  appName?: string;
  /** Filled as they arrive, so that after an error their number tells which statement failed. */
  replies: Reply[];
  /**
   * The caller closes the connection if the last statement fails. `Sync` is then never sent, so a
   * pooler never sees its server as free, and closes that too.
   */
  closesOnFailedEnd?: boolean;
}

export function isAtEnd({ internal, replies }: Pipeline): boolean {
  return replies.length === internal.length - 1;
}

interface Wire {
  stream: Socket;
  close(message: { type: 'S'; name: string }): void;
  flush(): void;
  sync(): void;
}

type Callback = (error: Error | null, result?: unknown) => void;

/** pg's own `Query` class. */
declare class PgQuery {
  constructor(text: unknown, values: unknown, callback: Callback);
  name?: string;
  text: string;
  hasBeenParsed(wire: Wire): boolean;
  requiresPreparation(): boolean;
  submit(wire: Wire): Error | null;
  handleError(error: Error, wire: Wire): void;
  handleDataRow(message: { fields: Row }): void;
  handleCommandComplete(message: { text: string }, wire: Wire): void;
}

type PipelineQuery = new (
  pipeline: Pipeline,
  prepared: Set<string> | undefined,
  callback: Callback,
) => PgQuery;

/** A subclass, since pipeline mode refuses other custom queries. */
function pipelineQueryClass(Query: typeof PgQuery): PipelineQuery {
  return class extends Query {
    private internalRows: Row[] = [];

    constructor(
      private readonly pipeline: Pipeline,
      private readonly prepared: Set<string> | undefined,
      callback: Callback,
    ) {
      const { internal, app } = pipeline;
      const query =
        app?.query ?? internal.reduce((all, [text]) => (all ? `${all}; ${text}` : text), '');
      super(typeof query === 'string' ? query : copyOf(query), app?.values, callback);
      // Still unnamed to pg. With no name, OpenTelemetry's SQL commenter sends a plain copy instead.
      this.name ??= '';
    }

    override requiresPreparation(): boolean {
      return true;
    }

    override submit(wire: Wire): Error | null {
      const { stream } = wire;
      const messages = (wire.stream = new Outgoing());
      try {
        return this.writeTo(wire, messages);
      } finally {
        wire.stream = stream;
        messages.sendTo(stream);
      }
    }

    override hasBeenParsed(wire: Wire): boolean {
      return !!this.pipeline.appName || super.hasBeenParsed(wire);
    }

    private writeTo(wire: Wire, messages: Outgoing): Error | null {
      const { internal, app, appName, closesOnFailedEnd } = this.pipeline;
      for (const [text, ...values] of internal) {
        const name = this.prepared && nameOf(text);
        this.parse(wire, messages, name, text);
        messages.execute(name ?? '', values);
      }
      if (app && !appName) return super.submit(wire);
      if (app) {
        this.parse(wire, messages, (this.name = appName), this.text);
        super.submit(wire);
        // pg would keep a record of the name, which could not be taken back.
        this.name = '';
      } else if (closesOnFailedEnd) wire.flush();
      else wire.sync();
      return null;
    }

    private parse(wire: Wire, messages: Outgoing, name: string | undefined, text: string): void {
      if (!name) return messages.parse('', text);
      if (this.prepared!.has(name)) return;
      wire.close({ type: 'S', name });
      messages.parse(name, text);
      this.prepared!.add(name);
    }

    override handleError(error: Error, wire: Wire): void {
      if (this.pipeline.closesOnFailedEnd && !isAtEnd(this.pipeline)) wire.sync();
      super.handleError(error, wire);
    }

    override handleDataRow(message: { fields: Row }): void {
      if (this.isAtInternal) this.internalRows.push(message.fields);
      else super.handleDataRow(message);
    }

    override handleCommandComplete(message: { text: string }, wire: Wire): void {
      if (!this.isAtInternal) return super.handleCommandComplete(message, wire);
      if (this.pipeline.closesOnFailedEnd && isAtEnd(this.pipeline)) wire.sync();
      this.pipeline.replies.push(new TaggedReply(message.text, this.internalRows));
      this.internalRows = [];
    }

    private get isAtInternal(): boolean {
      return this.pipeline.replies.length < this.pipeline.internal.length;
    }
  };
}

const classes = new WeakMap<object, PipelineQuery>();

/** Resolves to the result of the app's statement. It takes one round trip where pg allows that. */
export function sendPipeline(client: PgClient, pipeline: Pipeline): Promise<unknown> {
  const { internal, app, replies } = pipeline;
  if (app && internal.length === 0) return client.query(app.query, app.values);
  if (!client.connection) return sendInTurn(client, pipeline);
  if (app && !isSingle(app, client)) {
    return sendPipeline(client, { internal, replies }).then(() =>
      client.query(app.query, app.values),
    );
  }
  const { Query } = client.constructor as unknown as { Query: typeof PgQuery };
  if (!classes.has(Query)) classes.set(Query, pipelineQueryClass(Query));
  return new Promise((resolve, reject) => {
    const prepared = preparedNames(client);
    const settle: Callback = (error, result) => {
      if (!error) return resolve(result);
      if (replies.length < internal.length) forgetPrepared(client, error);
      reject(error);
    };
    void client.query(new (classes.get(Query)!)(pipeline, prepared, settle));
  });
}

/** The options of a query that leave it one statement with one answer. */
const PLAIN_OPTIONS = new Set(['text', 'values', 'rowMode', 'types', 'name']);

/**
 * Older versions of pg write the callback into the object, which the app may use again. A spread
 * would miss the getters of its class.
 */
export function copyOf(query: object): object {
  return Object.fromEntries([...PLAIN_OPTIONS].map((key) => [key, Reflect.get(query, key)]));
}

/** Whether the app's query can follow other statements in one round trip. */
function isSingle(app: AppQuery, client: PgClient): boolean {
  const query = (typeof app.query === 'string' ? { text: app.query } : app.query) as Record<
    string,
    unknown
  >;
  const { text, name, submit } = query;
  const values = app.values ?? query.values ?? [];
  if (typeof text !== 'string' || !Array.isArray(values) || submit) return false;
  for (const key in query) if (query[key] !== undefined && !PLAIN_OPTIONS.has(key)) return false;
  // pg would take the reply to our Parse as the sign that it has prepared the name.
  if (name) return client.connection!.parsedStatements[name as string] === text;
  // Text with no values may hold several statements, which only the simple protocol takes.
  return values.length > 0 || !text.includes(';');
}

/** pg-native accepts no custom queries, and sends a Buffer as if it were text. */
async function sendInTurn(
  client: PgClient,
  { internal, app, replies }: Pipeline,
): Promise<unknown> {
  for (const [text, ...given] of internal) {
    const values = given.map((each) =>
      Buffer.isBuffer(each) ? `\\x${each.toString('hex')}` : each,
    );
    replies.push((await client.query({ text, values, rowMode: 'array' })) as Reply);
  }
  return app && client.query(app.query, app.values);
}
