import { createRequire } from 'node:module';
import { Module } from '@nestjs/common';

const { DATABASE_URL, DBOS_INSTALL } = process.env;
const { DBOS } = createRequire(DBOS_INSTALL)('@dbos-inc/dbos-sdk');

@Module({})
class DbosModule {
  async onApplicationBootstrap() {
    DBOS.setConfig({
      name: 'bench',
      systemDatabaseUrl: DATABASE_URL,
      runAdminServer: false,
      logLevel: 'warn',
    });
    await DBOS.launch();
  }
}

export const imports = [DbosModule];
export const Protected = () => () => {};

/** A workflow whose id is the request's key. */
export function inSteps(checkout) {
  const step = (name, work) => DBOS.runStep(work, { name });
  const workflow = DBOS.registerWorkflow((body) => checkout(body, step, step), {
    name: 'checkout',
  });
  return (body, key) => DBOS.withNextWorkflowID(key, () => workflow(body));
}
