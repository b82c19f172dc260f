import { ExecutionContextHost } from '@nestjs/core/helpers/execution-context-host.js';
import { from, isObservable, lastValueFrom, type Observable, of, throwError, toArray } from 'rxjs';
import type { Engine } from '../core/engine.js';
import { contained } from '../core/log.js';
import { messageOf } from '../core/exception.js';
import { type Broker, type Verdict, VERDICTS } from './brokers.js';
import type { Consumer } from './consumer.js';
import { reportDeadLetter } from './dead-letter.js';
import { asksForRedelivery } from './delivery.js';
import { type DeadLetter, type Receipt, receipts } from './receipt.js';

/** A handler as Nest's server calls it: with its guards, interceptors and exception filters. */
export interface Listener {
  (data: unknown, context: object): Promise<unknown>;
  isEventHandler?: boolean;
  extras?: object;
  next?: Listener;
}

export interface Receiver {
  listener: Listener;
  /** Absent for an undecorated handler that shares its messages with a consumer. */
  consumer?: Consumer;
}

interface Report {
  consumer?: Consumer;
  replies: PromiseSettledResult<unknown[]>;
  verdict: Verdict;
  deadLetter?: DeadLetter;
}

/** What Nest's default filter makes of every exception but an `RpcException`. */
const UNEXPECTED = 'Internal server error';

/** One delivery: runs all its handlers, and answers the broker once, after the last has ended. */
export class Settlement {
  private readonly isRequest: boolean;

  constructor(
    private readonly engine: Engine,
    private readonly broker: Broker,
    private readonly receivers: Receiver[],
    private readonly data: unknown,
    private readonly context: object,
  ) {
    this.isRequest = !receivers[0].listener.isEventHandler && broker.isRequest(context);
  }

  async run(): Promise<Observable<unknown>> {
    const { activity, stopping } = this.engine;
    // Shutdown waits for the answers to work that was under way, not for what it turns away.
    if (stopping.aborted) return this.settle();
    activity.begin();
    return this.settle().finally(() => activity.end());
  }

  private async settle(): Promise<Observable<unknown>> {
    const reports = await Promise.all(this.receivers.map((receiver) => this.deliver(receiver)));
    const verdict = await this.conclude(reports);
    // If this fails the broker delivers again, and that delivery is a duplicate like any other.
    await contained('Answering the broker', () => this.broker.settle(this.context, verdict));

    if (!this.isRequest && verdict !== 'again') return of(undefined);
    const { replies } = reports.find((report) => report.verdict === verdict) ?? reports[0];
    if (replies.status === 'rejected') return throwError(() => replies.reason as unknown);
    if (this.isRequest) return from(replies.value);
    // Kafka moves on unless the handler fails, and a filter may have swallowed the failure.
    return throwError(() => new Error('The message is left to be delivered again.'));
  }

  private async deliver({ listener, consumer }: Receiver): Promise<Report> {
    const receipt: Receipt = {};
    const context = this.broker.holdBack(this.context, receipt);
    receipts.set(context, receipt);
    const [replies] = await Promise.allSettled([listener(this.data, context).then(repliesOf)]);
    const error: unknown = replies.status === 'rejected' ? replies.reason : undefined;
    const { ending, rejection } = receipt;

    const report = (verdict: Verdict, deadLetter?: DeadLetter): Report => ({
      consumer,
      replies,
      verdict,
      deadLetter,
    });
    const refused = (fallback: string): Report =>
      report('drop', consumer && deadLetterOf(consumer, [this.data, context], error, fallback));

    if (ending === 'committed') return report('done');
    if (rejection?.requeue || asksForRedelivery(error)) return report('again');
    if (receipt.deadLetter) return report('drop', receipt.deadLetter);
    if (rejection) return refused('The message was rejected by hand.');
    if (!consumer && replies.status === 'fulfilled') return report('done');
    if (consumer && !ending && !isUnexpected(error)) return refused('A guard refused the message.');
    // The sender of a request is told, and must not find that it ran later after all.
    return report(this.isRequest ? 'drop' : 'again');
  }

  /** Dead letters are reported only once no other handler needs the message again. */
  private async conclude(reports: Report[]): Promise<Verdict> {
    const worst = VERDICTS.findLast((one) => reports.some(({ verdict }) => verdict === one))!;
    if (worst !== 'drop') return worst;
    for (const { consumer, deadLetter } of reports) {
      if (deadLetter && !(await reportDeadLetter(consumer!, deadLetter))) return 'again';
    }
    return 'drop';
  }
}

async function repliesOf(result: unknown): Promise<unknown[]> {
  return isObservable(result) ? lastValueFrom(result.pipe(toArray())) : [result];
}

function deadLetterOf(
  { handler }: Consumer,
  args: unknown[],
  cause: unknown,
  reason: string,
): DeadLetter {
  const context = new ExecutionContextHost(args, handler.controller, handler.method as () => void);
  context.setType('rpc');
  return { error: new Error(reason, { cause }), context };
}

/** Tells a guard that broke, as when its database is down, from one that said no. */
function isUnexpected(error: unknown): boolean {
  return error instanceof Error || messageOf(error) === UNEXPECTED;
}
