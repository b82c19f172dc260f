import { paymentTests } from './suite/payments.js';
import { reconcilerTests } from './suite/reconciler.js';
import { refundTests } from './suite/refunds.js';
import { upgradeTests } from './suite/upgrade.js';
import { webhookTests } from './suite/webhook.js';

describe('payments', paymentTests);
describe('refunds', refundTests);
describe('the webhook', webhookTests);
describe('the reconciler', reconcilerTests);
describe('an upgrade', upgradeTests);
