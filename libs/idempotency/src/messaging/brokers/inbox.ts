import { from, type Observable, of, throwError } from 'rxjs';
import { LATE, within } from '../../core/async.js';
import type { Engine } from '../../core/engine.js';
import { consumerScope } from '../../core/identity.js';
import { contained } from '../../core/log.js';
import { attempt, type Receiver, type Report, unattempted } from './run-handler.js';
import { Backlog } from './backlog.js';
import { type Broker, type Custody, type Message, type Verdict, VERDICTS } from './broker.js';
import { reportDeadLetter } from '../dead-letter.js';

const STORE_CHECK_MS = 5_000;
const STOPPING = new Error('The app is shutting down, so the message is left to the broker.');

/** The deliveries that one server has not answered yet. */
export class Inbox {
  readonly backlog: Backlog;
  private readonly holds = new Set<AbortController>();
  private isClosing = false;

  constructor(
    readonly engine: Engine,
    readonly broker: Broker,
  ) {
    this.backlog = new Backlog(engine.inFlight.max);
    engine.stopping.addEventListener('abort', () => this.endWaits());
  }

  get isStopping(): boolean {
    return this.isClosing || this.engine.stopping.aborted;
  }

  async receive(receivers: Receiver[], message: Message): Promise<Observable<unknown>> {
    const { activity, stopping } = this.engine;
    const hold = new AbortController();
    if (this.isStopping) hold.abort(STOPPING);
    // Shutdown waits for the answers to work that was under way, not for what it turns away.
    const isAwaited = !stopping.aborted;
    if (isAwaited) activity.begin();
    this.holds.add(hold);
    try {
      return await new Settlement(this, receivers, message, hold).run();
    } finally {
      this.holds.delete(hold);
      if (isAwaited) activity.end();
    }
  }

  /** A standalone microservice closes its server first, and that may wait for the handlers. */
  async close(closeServer: () => unknown): Promise<void> {
    this.isClosing = true;
    this.endWaits();
    try {
      await this.broker.beforeClose?.();
      await closeServer();
    } finally {
      this.isClosing = false;
    }
  }

  private endWaits(): void {
    for (const hold of this.holds) hold.abort(STOPPING);
  }
}

/** One delivery: runs all its handlers, as often as it takes, and then answers the broker once. */
class Settlement {
  private readonly isRequest: boolean;
  private readonly custody: Custody;
  /** Aborts when the message may wait here no longer. */
  private readonly signal: AbortSignal;
  private attempts: number;
  private reports: Report[] = [];

  constructor(
    private readonly inbox: Inbox,
    private readonly receivers: Receiver[],
    private readonly message: Message,
    hold: AbortController,
  ) {
    const [, context] = message;
    this.isRequest = !receivers[0].listener.isEventHandler && inbox.broker.isRequest(context);
    this.custody = inbox.broker.take(context, (reason) => hold.abort(reason));
    this.signal = hold.signal;
    this.attempts = this.custody.attempts;
  }

  async run(): Promise<Observable<unknown>> {
    let verdict: Verdict = 'wait';
    try {
      verdict = await this.persist();
    } finally {
      // If this fails the broker delivers again, and that delivery is a duplicate like any other.
      await contained('Answering the broker', () =>
        this.custody.settle(verdict, this.attempts, this.inbox.isStopping),
      );
    }
    return this.replyFor(verdict);
  }

  /** Tries until the message has ended, or has to go back to the broker. */
  private async persist(): Promise<Verdict> {
    const { custody, signal } = this;
    const { backlog } = this.inbox;
    const tryOnce = (): Promise<Verdict> => this.tryOnce();
    for (let refusals = 0; ;) {
      // The sender of a request is waiting, and may be a handler that holds a turn.
      const verdict = await (this.isRequest ? tryOnce() : backlog.inTurn(signal, tryOnce));
      if (!verdict) return 'wait';
      if (verdict !== 'wait') backlog.madeProgress();
      if (verdict === 'done' || verdict === 'drop') return verdict;

      if (verdict === 'wait') await backlog.afterRefusal(++refusals, signal);
      else if (custody.redelivers) await backlog.afterFailure(this.attempts, signal);
      else await backlog.afterFailure(this.attempts - Math.max(custody.attempts - 1, 0), signal);
      if (signal.aborted || (verdict === 'again' && custody.redelivers)) return verdict;
    }
  }

  private async tryOnce(): Promise<Verdict> {
    this.reports = await this.deliver();
    if (worstOf(this.reports) === 'again') {
      if (await this.isStoreAway()) return 'wait';
      this.attempts++;
      for (const report of this.reports) {
        const { maxAttempts = this.custody.maxAttempts } = report.consumer.options;
        if (report.verdict === 'again' && this.attempts >= maxAttempts) report.verdict = 'drop';
      }
    }
    const verdict = worstOf(this.reports);
    // Dead letters are reported only once no other handler needs the message again.
    if (verdict !== 'drop') return verdict;
    for (const { consumer, deadLetter } of this.reports) {
      if (deadLetter && !(await reportDeadLetter(consumer, deadLetter))) return 'wait';
    }
    return 'drop';
  }

  private async deliver(): Promise<Report[]> {
    const { receivers, custody, isRequest } = this;
    const skip = (verdict: Verdict, error: unknown): Report[] =>
      receivers
        .filter(({ isDecorated }) => isDecorated)
        .map(({ consumer }) => unattempted(consumer, this.message, verdict, error));
    if (custody.isAtRisk) {
      return skip('drop', new Error('Crashes or lost connections have used up its deliveries.'));
    }
    let { message } = this;
    try {
      if (this.reports.length > 0) message = await custody.fresh(this.attempts);
    } catch (error) {
      return skip('again', error);
    }
    return Promise.all(
      receivers.map((receiver) => attempt(this.inbox.broker, receiver, message, isRequest)),
    );
  }

  /** An outage also breaks guards, and handlers that wrap its errors in their own. */
  private async isStoreAway(): Promise<boolean> {
    const id = { clientId: consumerScope(this.receivers[0].consumer.name), key: 'any' };
    const lookup = this.inbox.engine.store().then((store) => store.find(id));
    return (await within(STORE_CHECK_MS, lookup).catch(() => LATE)) === LATE;
  }

  private replyFor(verdict: Verdict): Observable<unknown> {
    if (this.isRequest) {
      const { replies } = this.reports[0];
      if (replies.status === 'fulfilled') return from(replies.value);
      return throwError(() => replies.reason as unknown);
    }
    if (verdict === 'done' || verdict === 'drop') return of(undefined);
    // Kafka moves on unless the handler fails, and rejoins its group if the error says so.
    return throwError(
      () => (this.signal.reason as unknown) ?? new Error('The message will be delivered again.'),
    );
  }
}

function worstOf(reports: Report[]): Verdict {
  return VERDICTS.findLast((one) => reports.some(({ verdict }) => verdict === one))!;
}
