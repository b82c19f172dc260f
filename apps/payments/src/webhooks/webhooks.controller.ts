import {
  Body,
  Controller,
  HttpCode,
  HttpStatus,
  Post,
  UseGuards,
  ValidationPipe,
} from '@nestjs/common';
import { ApiHeader, ApiOperation } from '@nestjs/swagger';
import { Idempotent, webhook } from 'nestjs-idempotency-keys';
import { PaymentsService } from '../payments/payments.service.js';
import { ProcessorEvent } from './processor-event.dto.js';
import { SignatureGuard } from './signature.guard.js';
import { SIGNATURE_HEADER } from './signature.js';

@Controller('webhooks')
@UseGuards(SignatureGuard)
export class WebhooksController {
  constructor(private readonly payments: PaymentsService) {}

  /** An event about an unknown payment gets 404, which is not stored: its redelivery runs. */
  @Post('processor')
  @HttpCode(HttpStatus.NO_CONTENT)
  @Idempotent(
    webhook({
      provider: 'processor',
      eventId: (context) => context.switchToHttp().getRequest<{ body: ProcessorEvent }>().body.id,
    }),
  )
  @ApiOperation({ summary: "Take the processor's signed events" })
  @ApiHeader({ name: SIGNATURE_HEADER, required: true })
  async receive(@Body(ValidationPipe) event: ProcessorEvent): Promise<void> {
    if (event.type === 'charge.settled')
      await this.payments.settle(event.chargeId, event.paymentId);
  }
}
