// A JMS client of ActiveMQ: URL USER PASSWORD DESTINATION KIND...
// It sends one message of each kind, and prints each one's JMSMessageID.
import java.util.*;
import javax.jms.*;
import org.apache.activemq.ActiveMQConnectionFactory;
import org.apache.activemq.command.ActiveMQDestination;

public class StompJms {
    // A class that the broker does not have.
    static class Order implements java.io.Serializable {
        int amount = 9000;
    }

    static Message map(Session session) throws JMSException {
        MapMessage map = session.createMapMessage();
        map.setString("name", "Zo\u00eb <\"&'> \\ \u0001\r\n");
        map.setString("price", "10.0");
        map.setString("flag", "true");
        map.setString("blank", "");
        map.setLong("id", Long.MAX_VALUE);
        map.setInt("count", -3);
        map.setShort("short", (short) 7);
        map.setByte("byte", (byte) -1);
        map.setDouble("rate", 1.5e-7);
        map.setDouble("nan", Double.NaN);
        map.setFloat("float", 0.25f);
        map.setBoolean("paid", true);
        map.setChar("grade", 'A');
        map.setBytes("raw", new byte[100]);
        map.setObject("nothing", null);
        map.setObject("lines", new ArrayList<>(List.of(1, "two", new HashMap<>(Map.of("sku", "007")))));
        return map;
    }

    static Message make(Session session, String kind) throws JMSException {
        switch (kind) {
            case "map": return map(session);
            case "empty-map": return session.createMapMessage();
            case "empty-text": return session.createTextMessage("");
            case "empty-bytes": return session.createBytesMessage();
            case "emoji": return session.createTextMessage("a\ud83d\ude00\u0000z");
            case "known-object": return session.createObjectMessage("a string");
            case "foreign-object": return session.createObjectMessage(new Order());
            case "stream":
                StreamMessage stream = session.createStreamMessage();
                stream.writeInt(9000);
                return stream;
            default: return session.createTextMessage(kind);
        }
    }

    public static void main(String[] args) throws JMSException {
        Connection connection = new ActiveMQConnectionFactory(args[0]).createConnection(args[1], args[2]);
        try {
            connection.start();
            Session session = connection.createSession(false, Session.AUTO_ACKNOWLEDGE);
            MessageProducer producer =
                session.createProducer(ActiveMQDestination.createDestination(args[3], ActiveMQDestination.QUEUE_TYPE));
            for (String kind : Arrays.copyOfRange(args, 4, args.length)) {
                Message message = make(session, kind);
                message.setStringProperty("kind", kind);
                if (kind.equals("request")) message.setJMSReplyTo(session.createTemporaryQueue());
                producer.send(message);
                System.out.println(message.getJMSMessageID());
                if (kind.equals("request")) {
                    Message reply = session.createConsumer(message.getJMSReplyTo()).receive(60000);
                    System.out.println(reply.getJMSCorrelationID());
                }
            }
        } finally {
            connection.close();
        }
    }
}
