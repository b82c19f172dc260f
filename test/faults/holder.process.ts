// An app for tests to kill and freeze. Its handlers stop where the body says, until a message comes.
import { once } from 'node:events';
import { startApp } from '../support/app.js';
import { scripted } from '../support/scripted.controller.js';

const { database, route } = JSON.parse(process.argv[2]);
const { script, controller } = scripted(route);
const resumed = once(process, 'message');
script.handler = async ({ charges, body }) => {
  if (body.writesFirst) await charges.save({});
  process.send('stopped');
  await resumed;
  if (!body.writesFirst) await charges.save({});
};
const { url } = await startApp({ database, controllers: [controller] });
process.on('disconnect', () => process.exit());
process.send(url);
