// An app whose handler writes and then declines, while other code goes on querying. Nothing here
// handles a rejection, because without the decorator there is none.
import { ForbiddenException, UseInterceptors } from '@nestjs/common';
import { catchError, concatMap, finalize, identity, Subject, tap } from 'rxjs';
import { startApp } from '../support/app.js';
import { Charge } from '../support/charge.entity.js';
import { scripted } from '../support/scripted.controller.js';
import { sleep } from '../support/waiting.js';

const { emit } = process;
const isUntouched = () => process.emit === emit && !process.listenerCount('unhandledRejection');

const audit = () => dataSource.manager.save(Charge, { reference: 'audit' });
const OPERATORS = {
  'awaited-audit': catchError((error) => audit().then(() => Promise.reject(error))),
  'void-audit': tap({ error: () => void audit() }),
  'final-audit': finalize(() => void audit()),
};
const audit$ = new Subject();
audit$.pipe(concatMap((reference) => dataSource.manager.save(Charge, { reference }))).subscribe();

const LATE_WORK = {
  stream: () => ['one', 'two', 'three'].forEach((reference) => audit$.next(reference)),
  'slow-read': (charges) => (void charges.query('SELECT pg_sleep(0.5)'), sleep(20)),
  'nested-run': (charges) =>
    void idempotency.run({ consumer: 'late', key: 1 }, () => charges.save({})),
  'timer-read': (charges) => setTimeout(() => void charges.count(), 20),
  'timer-save': (charges) => setTimeout(() => void charges.save({ reference: 'late' }), 20),
  'under-way': () =>
    new Promise((begun) => {
      void dataSource.transaction(async (manager) => {
        begun(await manager.save(Charge, { reference: 'first half' }));
        await sleep(20);
        await manager.save(Charge, { reference: 'second half' });
      });
    }),
};

const auditing = {
  intercept: (context, next) =>
    next.handle().pipe(OPERATORS[context.switchToHttp().getRequest().body.idiom] ?? identity),
};
const { script, controller } = scripted(undefined, UseInterceptors(auditing));
script.handler = async ({ charges, body }) => {
  await charges.save({ reference: 'declined' });
  await LATE_WORK[body.idiom]?.(charges);
  setTimeout(() => process.send(isUntouched() && 'done'), body.idiom === 'slow-read' ? 700 : 150);
  throw new ForbiddenException();
};

const database = JSON.parse(process.argv[2]);
const { url, dataSource, idempotency } = await startApp({ database, controllers: [controller] });
process.on('disconnect', () => process.exit());
process.send(url);
