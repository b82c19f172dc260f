import type { AppQuery, Reply, Statement } from '../connection/pipeline.js';
import type { Frame } from '../transaction/frame.js';
import type { AppStatement, TransactionHooks, Wait } from '../transaction/hooks.js';
import type { RequestTransaction } from '../transaction/request-transaction.js';
import { seesNewCommits } from '../transaction/terms.js';
import { type Ask, readVocabulary } from './catalog.js';
import { CommitBarrier } from './commit-barrier.js';
import { HandOver, LatestAnswer } from './hand-over.js';
import { Participant } from './participant.js';
import { RepeatedReads } from './repeated-reads.js';
import { SessionState } from './session-state.js';
import { type Analysis, inert, SqlAnalyzer } from './sql-analyzer.js';
import { scan, type SqlText } from './sql-scanner.js';

/**
 * All that the library infers: what a statement does, and which request depends on which. A net
 * takes no lock and makes no write of its own, and its refusal is never stored.
 */
export class SafetyNets {
  readonly barrier = new CommitBarrier();
  readonly latestAnswer = new LatestAnswer();

  private constructor(readonly analyzer: SqlAnalyzer) {}

  static async open(ask: Ask): Promise<SafetyNets> {
    return new SafetyNets(new SqlAnalyzer(await readVocabulary(ask)));
  }

  readonly createHooks = (transaction: RequestTransaction): TransactionHooks =>
    new NetHooks(this, transaction);
}

/** The hooks keep what they have learned of a statement on it. */
type Analyzed = AppStatement & { text?: SqlText; analysis?: Analysis };

class NetHooks implements TransactionHooks {
  session?: SessionState;
  private readonly participant: Participant;
  private readonly handOver: HandOver;
  private hasHandlerEnded = false;
  private repeatedReads?: RepeatedReads;

  constructor(
    private readonly nets: SafetyNets,
    private readonly transaction: RequestTransaction,
  ) {
    const parent = transaction.parent?.hooks as NetHooks | undefined;
    this.participant = new Participant(transaction, parent?.participant);
    this.handOver = new HandOver(nets.latestAnswer, this.participant, parent?.handOver);
  }

  onStatement(statement?: Analyzed): void {
    if (!this.isLate) this.handOver.noteAction(false);
    if (!statement) return;
    // A statement of ours comes with its kind.
    const known =
      statement.kind === 'write'
        ? this.nets.analyzer.known(statement.sql)
        : inert(scan(''), statement.kind);
    if (known) return adopt(statement, known);
    statement.text = scan(statement.sql);
    statement.kind = statement.text.kind;
  }

  beforeStatement(statement: Analyzed, top: Frame): Wait {
    if (statement.analysis) return this.waitForOthers(statement.analysis, top);
    const analyzing = this.nets.analyzer.analyze(statement.sql, statement.text!, this.ask);
    return analyzing.then((analysis) => {
      adopt(statement, analysis);
      return this.waitForOthers(analysis, top);
    });
  }

  aroundStatement<T>(
    statement: Analyzed,
    top: Frame,
    passed: Frame[],
    send: () => Promise<T>,
  ): Promise<T> {
    const analysis = statement.analysis!;
    const { effects, writes, kind } = analysis;
    // Postgres has refused it as a read, against what the catalog showed.
    const tables = statement.kind === kind ? writes : 'any';
    if (tables.length > 0) {
      this.participant.noteWrite(tables);
      this.nets.barrier.add(this.participant);
    }
    const run = effects ? () => this.sessionState().around(statement, analysis, top, send) : send;
    if (passed.length === 0 && !this.repeatedReads && statement.own?.level?.kind !== 'manual')
      return run();
    this.repeatedReads ??= new RepeatedReads(this.participant, (read) => this.peek([], read));
    return this.repeatedReads.aroundStatement(statement, analysis, passed, top, run);
  }

  onAnswer(isWrite: boolean): void {
    this.handOver.noteAnswer(isWrite);
  }

  aroundRollback(frames: Frame[], rollBack: () => Promise<void>): Promise<void> {
    for (const frame of frames) this.session?.discard(frame);
    return this.repeatedReads?.aroundRollback(frames, rollBack) ?? rollBack();
  }

  onHandlerStart(): void {
    this.hasHandlerEnded = false;
    this.participant.advance('running');
  }

  onHandlerEnd(): Wait {
    this.hasHandlerEnded = true;
    this.participant.advance('handler ended');
    return this.settle();
  }

  beforeCommit(): Wait {
    this.participant.advance('committing');
    return this.transaction.parent ? undefined : this.settle();
  }

  onTransactionEnd(): void {
    this.nets.barrier.remove(this.participant);
    this.participant.noteEnd();
    this.participant.advance(this.hasHandlerEnded ? 'handler ended' : 'running');
  }

  private get isLate(): boolean {
    return this.transaction.terms.purpose === 'late';
  }

  private waitForOthers(analysis: Analysis, top: Frame): Wait {
    const { reads, text } = analysis;
    if (reads.length === 0 || this.isLate) return undefined;
    const { lazy, terms } = this.transaction;
    const hasSnapshot = lazy.hasBegun && !seesNewCommits(terms);
    if (hasSnapshot) return undefined;
    const atBarrier = (): Wait => this.nets.barrier.wait(this.participant, analysis, this.ask);
    const woken = text.hasSelect ? this.handOver.beforeRead(reads, top, this.ask) : undefined;
    return woken ? woken.then(atBarrier) : atBarrier();
  }

  private settle(): Wait {
    const { lazy, stack } = this.transaction;
    if (stack.isOver) return undefined;
    this.handOver.noteAction(true);
    return this.handOver.settle((statements) => lazy.enqueue(() => this.ask(statements)));
  }

  private sessionState(): SessionState {
    return (this.session ??= new SessionState(
      this.transaction.lazy,
      this.transaction.terms.settings,
    ));
  }

  /** Called in the transaction's queue. */
  private readonly ask = (statements: Statement[]): Promise<Reply[]> =>
    this.peek(statements) as Promise<Reply[]>;

  /** Runs statements of ours, or else a read of the app's, where they cannot write or leave a lock. */
  private async peek(statements: Statement[], app?: AppQuery): Promise<unknown> {
    const { lazy } = this.transaction;
    if (app ? lazy.isPristine : !lazy.hasBegun) {
      const { result, replies } = await lazy.readAlone(statements, app);
      return app ? result : replies;
    }
    lazy.prepend(['SAVEPOINT idempotency_peek']);
    lazy.prepend(['SET LOCAL transaction_read_only = on']);
    try {
      return await (app ? lazy.run(app) : lazy.send(statements));
    } finally {
      if (lazy.hasBegun) lazy.prepend(['ROLLBACK TO SAVEPOINT idempotency_peek']);
      if (lazy.hasBegun) lazy.prepend(['RELEASE SAVEPOINT idempotency_peek']);
    }
  }
}

function adopt(statement: Analyzed, analysis: Analysis): void {
  statement.analysis = analysis;
  statement.kind = analysis.kind;
  statement.isPlainRead = analysis.isPlainRead;
}
