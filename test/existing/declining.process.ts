// An app whose handler writes and then declines, while other code goes on querying. Nothing here
// handles a rejection, because without the decorator there is none.
import { ForbiddenException, UseInterceptors } from '@nestjs/common';
import { catchError, finalize, identity, tap } from 'rxjs';
import { startApp } from '../support/app.js';
import { Charge } from '../support/charge.entity.js';
import { scripted } from '../support/scripted.controller.js';
import { sleep } from '../support/waiting.js';

const audit = () => dataSource.manager.save(Charge, { reference: 'audit' });
const OPERATORS = {
  'awaited-audit': catchError((error) => audit().then(() => Promise.reject(error))),
  'void-audit': tap({ error: () => void audit() }),
  'final-audit': finalize(() => void audit()),
};
const STRAGGLERS = {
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
  await STRAGGLERS[body.idiom]?.(charges);
  setTimeout(() => process.send('done'), 150);
  throw new ForbiddenException();
};

const database = JSON.parse(process.argv[2]);
const { url, dataSource } = await startApp({ database, controllers: [controller] });
process.on('disconnect', () => process.exit());
process.send(url);
