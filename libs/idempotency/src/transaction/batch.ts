import type { Writable } from 'node:stream';
import { type PgClient, pgError } from './pg.js';
import { PreparedStatements } from './prepared.js';

export type Statement = readonly [text: string, ...values: (string | Buffer)[]];

export interface Reply {
  /** The first word of the command tag, which is how an aborted `COMMIT` shows: as `ROLLBACK`. */
  command: string;
  rowCount: number;
  /** The last row, in Postgres's text form, untouched by the app's type parsers. */
  row?: (string | null)[];
}

interface Wire {
  stream: Writable;
  close(message: { type: 'S'; name: string }): void;
  parse(message: { name: string; text: string }): void;
  bind(message: { statement: string; values: unknown[] }): void;
  execute(message: object): void;
  sync(): void;
}

/**
 * Several statements in one round trip, with bind parameters, through the interface that pg offers
 * to pg-cursor. An error skips the rest.
 */
class Batch {
  private readonly replies: Reply[] = [];
  private row?: Reply['row'];

  constructor(
    private readonly statements: Statement[],
    private readonly prepared: PreparedStatements,
    /** pg and tracing libraries replace this member with wrappers of their own. */
    public callback: (error: Error | null, replies?: Reply[]) => void,
  ) {}

  get text(): string {
    return this.statements.map(([text]) => text).join('; ');
  }

  submit(wire: Wire): void {
    wire.stream.cork();
    for (const [text, ...values] of this.statements) {
      const [name, isNew] = this.prepared.nameOf(text);
      if (isNew && name) wire.close({ type: 'S', name });
      if (isNew) wire.parse({ name, text });
      wire.bind({ statement: name, values });
      wire.execute({});
    }
    wire.sync();
    wire.stream.uncork();
  }

  handleDataRow({ fields }: { fields: Reply['row'] }): void {
    this.row = fields;
  }

  handleCommandComplete({ text }: { text: string }): void {
    const words = text.split(' ');
    this.replies.push({ command: words[0], rowCount: Number(words.at(-1)) || 0, row: this.row });
    this.row = undefined;
  }

  handleError(error: Error): void {
    this.prepared.batchEnded(pgError(error));
    this.callback(error);
  }

  handleReadyForQuery(): void {
    this.prepared.batchEnded();
    this.callback(null, this.replies);
  }
}

export function sendBatch(client: PgClient, statements: Statement[]): Promise<Reply[]> {
  if (!client.connection || client.pipeline) return sendInTurn(client, statements);
  const prepared = PreparedStatements.of(client);
  const send = (batch: Statement[]): Promise<Reply[]> =>
    new Promise((resolve, reject) => {
      const settle: Batch['callback'] = (error, replies) =>
        error ? reject(error) : resolve(replies!);
      void client.query(new Batch(batch, prepared, settle));
    });
  if (prepared.isDirect !== undefined) return send(statements);
  return send([...statements, ['SELECT pg_backend_pid()']]).then((replies) => {
    prepared.isDirect = replies.pop()!.row![0] === String(client.processID);
    return replies;
  });
}

const AS_TEXT = { getTypeParser: () => (text: string) => text };

/** pg-native and pg's pipeline mode accept no custom queries. */
async function sendInTurn(client: PgClient, statements: Statement[]): Promise<Reply[]> {
  const replies: Reply[] = [];
  for (const [text, ...values] of statements) {
    const result = await client.query({ text, values, rowMode: 'array', types: AS_TEXT });
    const { command, rowCount, rows } = result as Reply & { rows: Reply['row'][] };
    replies.push({ command, rowCount: rowCount ?? 0, row: rows.at(-1) });
  }
  return replies;
}
